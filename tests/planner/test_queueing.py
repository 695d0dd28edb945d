"""The queueing formulas, against the step policy played out step by step."""

import random
from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from statistics import median, quantiles

import pytest

from llmserve_planner.catalog import find_model
from llmserve_planner.cost import Resources, StepCost
from llmserve_planner.machine import Processor
from llmserve_planner.memory import Footprint
from llmserve_planner.model_shape import ModelShape
from llmserve_planner.plan import Workload
from llmserve_planner.profiles import estimate_profile
from llmserve_planner.queueing import closed_loop, open_loop
from llmserve_planner.step_policy import share_step

SHAPE = ModelShape.from_config(find_model("SmolLM2-1.7B").config)
FOOTPRINT = Footprint(SHAPE, estimate_profile(Processor(), "native"), "int8", "int8")
COST = StepCost(FOOTPRINT, Resources(4, 40, "core", 2e-6))


@dataclass
class Request:
    arrived_s: float
    prompt_left: int
    outputs: int
    made: int = 0
    first_s: float = 0


def play(workload, batch, arrivals, resend, requests):
    """Returns the median and p95 TTFT, the median time per token, and the throughput."""
    rng, waiting, running, done, now_s = random.Random(0), deque(arrivals), [], [], 0.0
    prompt, output = workload.prompt_tokens, workload.output_tokens
    while len(done) < requests:
        now_s = now_s if running else max(now_s, waiting[0])
        # A request that arrives as a step begins has missed it.
        while waiting and len(running) < batch and (waiting[0] < now_s or not running):
            outputs = round(output * rng.uniform(0.7, 1.3))
            running.append(Request(waiting.popleft(), prompt, outputs))
        shares = share_step([one.prompt_left or 1 for one in running], 512)
        decodes = sum(not one.prompt_left for one in running)
        firsts = sum(
            one.prompt_left == share > 0 for one, share in zip(running, shares, strict=True)
        )
        now_s += COST.seconds(
            decodes, prompt + output / 2, sum(shares) - decodes, prompt / 2, firsts
        )
        for one, share in zip(list(running), shares, strict=True):
            one.prompt_left = max(0, one.prompt_left - share)
            one.made += not one.prompt_left
            if one.made == 1:
                one.first_s = now_s
            if one.made == one.outputs:
                running.remove(one)
                done.append((one, now_s))
                waiting.extend([now_s] * resend)
    steady = done[requests // 4 :]
    ttfts = [one.first_s - one.arrived_s for one, _ in steady]
    tpot_s = median((end_s - one.first_s) / (one.made - 1) for one, end_s in steady)
    throughput = sum(one.made for one, _ in steady[1:]) / (steady[-1][1] - steady[0][1])
    return median(ttfts), quantiles(ttfts, n=20)[-1], tpot_s, throughput


def assert_close(service, played, tpot_error=0.2):
    ttft_s, ttft_p95_s, tpot_s, throughput = played
    assert service.output_tokens_per_s == pytest.approx(throughput, rel=0.1)
    assert service.tpot_s == pytest.approx(tpot_s, rel=tpot_error)
    assert service.ttft_s == pytest.approx(ttft_s, rel=0.35)
    assert service.ttft_p95_s == pytest.approx(ttft_p95_s, rel=0.35)


@pytest.mark.parametrize("batch", [1, 4, 16, 48])
@pytest.mark.parametrize("lengths", [(128, 128), (1024, 128), (2000, 20), (32, 300)], ids=str)
def test_busy_clients(lengths, batch):
    workload = Workload(prompt_tokens=lengths[0], output_tokens=lengths[1])
    played = play(workload, batch, [0.0] * batch, resend=True, requests=60 + 12 * batch)
    assert_close(closed_loop(COST, workload, batch, 512), played)


@pytest.mark.parametrize("utilisation", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("lengths", [(128, 64), (1024, 32)], ids=str)
def test_poisson_arrivals(lengths, batch, utilisation):
    workload = Workload(prompt_tokens=lengths[0], output_tokens=lengths[1])
    full = closed_loop(COST, workload, batch, 512)
    rate_per_s = utilisation * full.output_tokens_per_s / workload.output_tokens
    rng = random.Random(1)
    arrivals = accumulate(rng.expovariate(rate_per_s) for _ in range(1600))
    played = play(workload, batch, arrivals, resend=False, requests=1500)
    # A short answer either meets a long prefill or does not, and the formulas know only averages.
    tpot_error = 0.7 if workload.prompt_tokens > 512 and batch > 1 else 0.2
    assert_close(open_loop(COST, workload, batch, 512, rate_per_s, 1), played, tpot_error)
