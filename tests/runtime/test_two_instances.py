"""Routing, figures and fail-over through `llmserve up`, on the native back end."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmserve.launcher.threads import thread_masks
from tests.runtime.harness import (
    TWO_INSTANCES,
    Server,
    make_plan,
    needs_two_cpus,
    uses_completions,
    wait_until,
)

pytestmark = [needs_two_cpus, uses_completions]


@pytest.fixture(scope="module")
def server(tiny_dir, tmp_path_factory):
    plan = make_plan(tiny_dir, TWO_INSTANCES, kv_tokens=1024)
    with Server(tmp_path_factory.mktemp("up"), plan) as server:
        yield server.ready()


def prompt(seed, length):
    return random.Random(seed).choices(range(100, 40000), k=length)


def requests_served(server):
    return [instance["requests"] for instance in server.status()["instances"]]


def test_pools_of_1024_tokens_each_finish_four_requests_of_600(server):
    before = requests_served(server)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda seed: server.complete(prompt(seed, 570), 30), range(8)))
    assert [reply.usage.total_tokens for reply in replies] == [600] * 8
    assert all(now > then for now, then in zip(requests_served(server), before, strict=True))
    assert server.is_idle()


def test_a_seed_gives_the_same_text_on_either_instance(server):
    def sample(seed):
        return server.complete([5, 6], 12, temperature=1, top_p=0.9, seed=seed).choices[0].text

    before = requests_served(server)
    assert sample(1) == sample(1)
    assert requests_served(server) == [count + 1 for count in before]
    assert sample(1) != sample(2)


def test_a_second_turn_goes_where_the_first_is_cached(server):
    for unrelated in (1, 2):  # taking turns would find the cache in only one of these
        first_turn = prompt(100 + unrelated, 200)
        server.complete(first_turn, 4)
        for seed in range(unrelated):
            server.complete(prompt(200 + 10 * unrelated + seed, 100), 4)
        usage = server.complete(first_turn + prompt(300, 40), 4).usage
        assert usage.prompt_tokens_details.cached_tokens == 192


def test_status_and_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    before = [server.metric(f"vllm:{name}") for name in names]
    for seed in (400, 401):
        server.complete(prompt(seed, 20), 9)
    after = [server.metric(f"vllm:{name}") for name in names]
    assert [now - then for now, then in zip(after, before, strict=True)] == [40, 18, 2]

    status = server.status()
    assert [status["prompt_tokens"], status["output_tokens"]] == after[:2]
    assert status["predicted"]["output_tokens_per_s"] > 0
    for part in [status, *status["instances"]]:
        assert all(figure > 0 for figure in part["measured"].values())
    for index, instance in enumerate(status["instances"]):
        counted = server.metric("llmserve:instance_generation_tokens_total", engine=str(index))
        assert counted == instance["output_tokens"]


def test_a_stream_outlives_its_instance(server):
    sampling = {"temperature": 1, "seed": 7, "frequency_penalty": 0.5}
    options = {**sampling, "stream_options": {"include_usage": True}}
    processes = [server.instance_process(index) for index in range(2)]
    length = 1000  # long enough to be caught running
    with server.complete(prompt(500, 10), length, stream=True, **options) as stream:
        chunks = [next(stream)]
        for process in processes:  # so that the reply cannot end while we look for it
            process.send_signal(signal.SIGSTOP)
        running = [instance["running"] for instance in server.status()["instances"]]
        victim = running.index(1)
        processes[victim].kill()
        processes[1 - victim].send_signal(signal.SIGCONT)
        chunks += stream
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (10, length)
    assert server.metric("llmserve:instance_restarts_total", engine=str(victim)) == 1
    undisturbed = server.complete(prompt(500, 10), length, **sampling)
    assert "".join(c.choices[0].text for c in chunks[:-1]) == undisturbed.choices[0].text
    wait_until(lambda: server.status()["instances"][victim]["state"] == "ready")
    assert thread_masks(server.instance_process(victim).pid).popitem()[1] == set(
        TWO_INSTANCES[victim]
    )
