"""An instance's latencies and throughput under load, in the steady state.

A request waits for the step under way, then for the prefills ahead of it, and is then prefilled in
chunks beside the others' decodes. Each step that carries a chunk slows every stream.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise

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
        # With a fixed number of clients the queue has no long tail: a wait is spread evenly.
        spread = 2 * (wait - backlog) * max(0.0, busy + quantile - 1) / max(busy, 1e-9) ** 2
        ahead = min(others, (backlog + spread) / service)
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
    if output_tokens_per_s > _MAX_UTILISATION * full.output_tokens_per_s:
        return replace(full, overloaded=True)

    # The number of requests in the instance is a birth-death chain: with n of them, it finishes
    # requests as fast as it would for n busy clients.
    paces = _paces(cost, workload, batch, step_tokens)
    ratios = (rate_per_s * cycle_s / n for n, (cycle_s, _) in enumerate(paces, 1))
    logs = list(accumulate(map(math.log, ratios), initial=0.0))
    peak = max(logs)
    weights = [math.exp(value - peak) for value in logs]
    spare_per_s = (full.output_tokens_per_s - output_tokens_per_s) / workload.output_tokens
    weights[-1] *= 1 + rate_per_s / spare_per_s  # a full batch, with a queue of any length
    cumulative = list(accumulate(weights))

    def others(quantile: float) -> int:
        """How many requests an arrival runs beside."""
        return min(batch - 1, bisect_left(cumulative, quantile * cumulative[-1]))

    steps = _Steps(cost, workload, batch, step_tokens)
    # Sakasegawa's approximation of how much less often a pool of servers is all busy than one is.
    pooling = math.sqrt(2 * (peers + 1)) - 1
    no_slot = (weights[-1] / cumulative[-1]) ** pooling
    slot_wait_s = no_slot / (2 * peers * spare_per_s)

    def ttft_s(quantile: float) -> float:
        # The queues add up: a burst that fills the batch also makes every prefill slower.
        beside = others(quantile)
        step_under_way_s = quantile * steps.decode_s(beside) if beside else 0
        prefill_s = steps.prefills * steps.mixed_s(beside)
        busy = min(_MAX_UTILISATION, rate_per_s * prefill_s) * (batch - 1) / batch
        prefill_wait_s = busy**pooling * prefill_s / (2 * peers * (1 - busy))  # M/D/c
        wait_s = _wait_s(no_slot, slot_wait_s, quantile)
        wait_s += _wait_s(busy**pooling, prefill_wait_s, quantile)
        return step_under_way_s + wait_s + prefill_s

    return Service(ttft_s(0.5), ttft_s(0.95), paces[others(0.5)][1], output_tokens_per_s)


def _paces(
    cost: StepCost, workload: Workload, batch: int, step_tokens: int
) -> list[tuple[float, float]]:
    """A request's whole time and its time per token, for 1 to `batch` busy clients."""

    def pace(clients: int) -> tuple[float, float]:
        service = closed_loop(cost, workload, clients, step_tokens)
        return clients * workload.output_tokens / service.output_tokens_per_s, service.tpot_s

    # Both are nearly linear, so they are interpolated between powers of two.
    knots = [*(2**power for power in range((batch - 1).bit_length())), batch]
    paces = [pace(1)]
    for low, high in pairwise(knots):
        (cycle_s, tpot_s), (next_cycle_s, next_tpot_s) = paces[-1], pace(high)
        paces += [
            (cycle_s + part * (next_cycle_s - cycle_s), tpot_s + part * (next_tpot_s - tpot_s))
            for part in (step / (high - low) for step in range(1, high - low + 1))
        ]
    return paces
