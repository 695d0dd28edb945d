"""Two real front-end processes around one router."""

import contextlib
import json
import signal
import socket
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import httpx
import psutil
import pytest

from llmserve.front_end.pool import LATE_PINGS, _hand_over
from llmserve.launcher.threads import thread_masks
from tests.runtime import harness
from tests.runtime.harness import CPUS, Server, is_gone, make_plan, metric_sum, wait_until

BODY = {"model": "served", "prompt": [5], "max_tokens": 20, "temperature": 0, "ignore_eos": True}
IMPATIENT = "from llmserve.front_end import pool; pool.FROZEN_PINGS = 12; "


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_dir):
    plan = make_plan(tiny_dir, front_end_cpus=CPUS[:1], front_end_processes=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "LLMSERVE", [*harness.LLMSERVE[:2], IMPATIENT + harness.LLMSERVE[2]])
        server = Server(tmp_path_factory.mktemp("up"), plan, arguments=["--log-format", "json"])
    with server:
        yield server.ready()


@pytest.fixture
def http(server):
    """Each request has a connection of its own, and so goes to the next process."""
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(base_url=server.url, limits=limits, trust_env=False, timeout=60) as client:
        yield client


def front_ends(http):
    return http.get("/status").json()["front_ends"]


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def test_they_are_pinned_and_announced(server, http):
    shown = front_ends(http)
    assert [(each["state"], each["cpus"]) for each in shown] == [("ready", CPUS[:1])] * 2
    for each in shown:
        assert psutil.Process(each["pid"]).ppid() == server.process.pid
        assert all(mask == {CPUS[0]} for mask in thread_masks(each["pid"]).values())
        assert f"Front end {each['index']}: pid {each['pid']}" in server.log


def test_they_share_the_requests_and_each_reports_the_sum(http):
    body = BODY | {"n": 2, "logprobs": 1, "echo": True, "prompt": [5, 6, 7]}
    replies = [http.post("/v1/completions", json=body).json() for _ in range(4)]
    assert all(reply["choices"] == replies[0]["choices"] for reply in replies)
    assert len(replies[0]["choices"][1]["logprobs"]["token_logprobs"]) == 23
    for _ in range(2):
        assert metric_sum(http.get("/metrics").text, "vllm:generation_tokens_total") == 160
    for _ in range(2):
        status = http.get("/status").json()
        assert [each["requests"] for each in status["front_ends"]] == [4, 4]
        assert status["requests"] == 8


def test_a_frozen_one_is_replaced_and_its_requests_are_aborted(server, http):
    body = BODY | {"max_tokens": 1000, "stream": True}
    instance = psutil.Process(http.get("/status").json()["instances"][0]["pid"])
    with suspended(instance), http.stream("POST", "/v1/completions", json=body) as doomed:
        (victim,) = (each for each in front_ends(http) if each["running"])
        process = psutil.Process(victim["pid"])
        process.suspend()
        with pytest.raises(httpx.TransportError):
            doomed.read()
    wait_until(lambda: is_gone(process))
    assert [http.post("/v1/completions", json=BODY).status_code for _ in range(2)] == [200, 200]
    status = http.get("/status").json()
    assert not (status["running"] or status["waiting"] or status["instances"][0]["kv_usage"])
    aborted = {"name": "vllm:request_success_total", "finished_reason": "abort"}
    assert metric_sum(http.get("/metrics").text, **aborted) == 1

    wait_until(lambda: "is ready again" in server.log)
    again = front_ends(http)[victim["index"]]
    assert (again["state"], again["restarts"], again["cpus"]) == ("ready", 1, CPUS[:1])
    assert again["requests"] == victim["requests"]
    assert f"Front end {victim['index']} froze" in server.log
    assert all(json.loads(line)["message"] for line in server.log.splitlines())


def test_sigterm_to_every_one_drains_them(server, http):
    instance = psutil.Process(http.get("/status").json()["instances"][0]["pid"])
    children = [psutil.Process(each["pid"]) for each in front_ends(http)]
    with ThreadPoolExecutor() as pool:
        with suspended(instance):
            replies = [pool.submit(http.post, "/v1/completions", json=BODY) for _ in range(2)]
            wait_until(lambda: server.status()["waiting"] == 2)  # leaves a connection idle
            for process in (server.process, *children):
                process.send_signal(signal.SIGTERM)
            wait_until(lambda: all(c.status != "LISTEN" for c in server.process.net_connections()))
            with pytest.raises(httpx.ConnectError):
                http.get("/health")
        assert [each.result().json()["usage"]["completion_tokens"] for each in replies] == [20, 20]
    assert server.process.wait(15) == 0  # sooner than the drain's limit
    assert all(map(is_gone, [instance, *children]))
    assert "Traceback" not in server.log


def test_sigkill_leaves_no_process_with_a_grammar_in_use(tmp_path, tiny_dir):
    schema = {"name": "long", "schema": {"type": "string", "minLength": 9000}}
    body = {
        "model": "served",
        "messages": [{"role": "user", "content": "Hi"}],
        "response_format": {"type": "json_schema", "json_schema": schema},
        "stream": True,
    }
    with Server(tmp_path, make_plan(tiny_dir, front_end_processes=2)) as server:
        with server.ready().http.stream(
            "POST", "/v1/chat/completions", json=body, timeout=60
        ) as reply:
            lines = reply.iter_lines()
            next(line for line in lines if line.startswith("data"))
            family = server.process.children(recursive=True)
            assert len(family) >= 5  # an instance, two front ends, and two grammar processes
            for child in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.suspend()
            server.process.kill()
        wait_until(lambda: all(map(is_gone, family)), timeout_s=10)


def test_connections_go_in_turn_past_the_dead_and_the_late():
    def takers(*states):
        turns = deque(Mock(process=Mock(serving=up, missed_pings=missed)) for up, missed in states)
        slots = list(turns)
        with socket.socket() as connection:
            for _ in range(6):
                _hand_over(connection, turns)
        return [slot.process.take.call_count for slot in slots]

    prompt, late, dead = (True, 1), (True, LATE_PINGS + 1), (False, 0)
    assert takers(prompt, late, prompt, dead) == [3, 0, 3, 0]
    assert takers(late, dead, late) == [3, 0, 3]
