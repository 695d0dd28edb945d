"""An instance's latencies and throughput under load, in the steady state.

A request waits for the step under way, then for the prefills ahead of it, and is then prefilled in
chunks beside the others' decodes. Each step that carries a chunk slows every stream.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from llmserve_planner.cost import StepCost
from llmserve_planner.plan import Workload
from llmserve_planner.step_policy import share_step

_MAX_UTILISATION = 0.98  # nearer to 1, waits swing too widely for any figure to hold


@dataclass(frozen=True)
class Service:
    ttft_s: float
    ttft_p95_s: float
    tpot_s: float
    output_tokens_per_s: float
    overloaded: bool = False  # arrivals outrun it; the figures are then those of a full batch


@lru_cache(maxsize=1024)
def _chunk_tokens(batch: int, step_tokens: int) -> int:
    """What the step policy gives a long prefill while the rest of the batch decodes."""
    return share_step([1] * (batch - 1) + [step_tokens + 1], step_tokens)[-1]


class _Steps:
    """The three kinds of step in a workload."""

    def __init__(self, cost: StepCost, workload: Workload, batch: int, step_tokens: int) -> None:
        self._cost, self._prompt = cost, workload.prompt_tokens
        self._context = workload.prompt_tokens + workload.output_tokens / 2
        self._chunk = _chunk_tokens(batch, step_tokens)
        self.budgets = self._prompt / self._chunk  # of a step's prefill budget, for one prompt
        self.prefills = math.ceil(self.budgets)
        self.decodes = workload.output_tokens - 1

    def decode_s(self, decodes: float) -> float:
        return self._cost.seconds(decodes, self._context)

    def mixed_s(self, decodes: float, prompts: float = 1) -> float:
        """A step that carries a chunk of so many prompts."""
        share = prompts / self.prefills
        tokens = share * self._prompt
        return self._cost.seconds(decodes, self._context, tokens, self._prompt / 2, share)

    def prefill_s(self, decodes: float) -> float:
        """How long one prompt holds up the next: less than its steps, if prompts share them."""
        return self.budgets * self.mixed_s(decodes, self.prefills / self.budgets)


def _wait_s(chance: float, mean_s: float, quantile: float) -> float:
    """Of a wait that happens with this chance, and is then exponential."""
    return mean_s / chance * math.log(chance / (1 - quantile)) if chance > 1 - quantile else 0.0


@lru_cache(maxsize=2**16)
def closed_loop(cost: StepCost, workload: Workload, batch: int, step_tokens: int) -> Service:
    """`batch` clients, each sending again as soon as it is answered."""
    steps = _Steps(cost, workload, batch, step_tokens)
    others, service = batch - 1, steps.budgets
    # Counted in steps, prefill is one server that the clients visit between spells of decoding.
    # Schweitzer's mean-value approximation of the time spent there is a quadratic.
    away = steps.decodes + steps.prefills - service + min(1, others)
    slope = away - service * batch
    visit = (math.sqrt(slope**2 + 4 * service * away - 2 * others * service**2) - slope) / 2
    backlog = max(0.0, batch * service - away - service)  # always there, once prefill is saturated
    wait = max(visit - service, backlog, 0.0)
    cycle = wait + service + away

    mixed_steps = min(cycle, batch * steps.prefills)
    prompts = batch * steps.prefills / mixed_steps
    beside = others * steps.decodes / cycle
    mixed_s = steps.mixed_s(beside, prompts)
    decode_steps = cycle - mixed_steps
    decoding = (batch * steps.decodes - mixed_steps * beside) / max(decode_steps, 1e-9)
    decode_s = steps.decode_s(min(batch, max(1.0, decoding)))
    cycle_s = mixed_steps * mixed_s + decode_steps * decode_s

    slowed = min(1.0, others * steps.prefills / max(1.0, cycle - steps.prefills))
    tpot_s = slowed * mixed_s + (1 - slowed) * decode_s
    # A client's next request arrives just after a step has begun without it.
    own_s = steps.prefills * mixed_s + (tpot_s if others else 0)
    busy = min(1.0, others * service / cycle)

    def ttft_s(quantile: float) -> float:
        ahead = min(others, (backlog + _wait_s(busy, wait - backlog, quantile)) / service)
        # Prompts that fit the same step do not queue, but each makes that step longer.
        company = slowed * (service < 1) if quantile > 1 - slowed else 0
        return own_s + max(ahead, company) * steps.prefill_s(beside)

    return Service(ttft_s(0.5), ttft_s(0.95), tpot_s, batch * workload.output_tokens / cycle_s)


@lru_cache(maxsize=2**16)
def open_loop(
    cost: StepCost, workload: Workload, batch: int, step_tokens: int, rate_per_s: float, peers: int
) -> Service:
    """Poisson arrivals, `rate_per_s` for each of `peers` instances, sent to the first free one."""
    full = closed_loop(cost, workload, batch, step_tokens)
    output_tokens_per_s = rate_per_s * workload.output_tokens
    utilisation = output_tokens_per_s / full.output_tokens_per_s
    if utilisation > _MAX_UTILISATION:
        return replace(full, overloaded=True)

    steps = _Steps(cost, workload, batch, step_tokens)
    beside = 0.0  # the other requests in decode; by Little's law it grows with the step time
    for _ in range(200):
        mixed_s, decode_s = steps.mixed_s(beside), steps.decode_s(beside + 1)
        own_s = steps.prefills * mixed_s
        prefilling = min(_MAX_UTILISATION, rate_per_s * own_s)
        interrupted = prefilling * (batch - 1) / batch
        tpot_s = 1 / (interrupted / max(mixed_s, decode_s) + (1 - interrupted) / decode_s)
        previous, beside = beside, min(batch - 1, rate_per_s * steps.decodes * tpot_s)
        if abs(beside - previous) <= 0.002 * beside:
            break
    tpot_s = min(tpot_s, full.tpot_s)
    held_s = own_s + steps.decodes * tpot_s
    slots_used = min(_MAX_UTILISATION, rate_per_s * held_s / batch)
    queues = [_queue(prefilling, own_s, peers), _queue(slots_used, held_s, peers * batch)]
    step_under_way_s = decode_s * (1 - math.exp(-beside))

    def ttft_s(quantile: float) -> float:
        waits = [_wait_s(chance, mean_s, quantile) for chance, mean_s in queues]
        return own_s + quantile * step_under_way_s + max(waits)

    return Service(ttft_s(0.5), ttft_s(0.95), tpot_s, output_tokens_per_s)


def _queue(utilisation: float, service_s: float, servers: int) -> tuple[float, float]:
    """The chance of waiting in M/D/c, and the mean wait, by Sakasegawa's approximation."""
    chance = utilisation ** (math.sqrt(2 * (servers + 1)) - 1)
    return chance, chance * service_s / (2 * servers * (1 - utilisation))
