"""The worker's side of the socket, and its supervisor, with a real instance process."""

import socket
from dataclasses import replace

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmserve.instance.messages import Load, Logprob, Output, Request
from llmserve.instance.wire import Abort, Channel, Decoder, Failed, Ready, Report, encode
from llmserve.launcher.fleet import Fleet
from tests.runtime.harness import CPUS, is_gone, make_plan, wait_until


@pytest.fixture
def spawn(tiny_dir):
    fleets = []

    def spawn(**fields):
        fleets.append(Fleet(make_plan(tiny_dir, **fields), tiny_dir, lambda done, total: None))
        fleets[-1].spawn(0)
        return fleets[-1]

    yield spawn
    for fleet in fleets:
        fleet.close()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2**31))), st.integers(1, 300))
def test_frames_survive_any_cutting(prompts, cut):
    output = Output(1, [2], logprobs=[Logprob(float("-inf"), [(3, -0.5)])])
    messages = [Report([output], Load(), 0, 0.1), *(Request(1, ids, 1) for ids in prompts)]
    data, decoder = b"".join(map(encode, messages)), Decoder()
    pieces = [data[start : start + cut] for start in range(0, len(data), cut)]
    assert [message for piece in pieces for message in decoder.feed(piece)] == messages


def test_last_words_arrive_before_the_closing():
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            channel = Channel(ours)
            assert channel.receive(wait=False) == []
            Channel(theirs).send(Failed("why"))
        assert channel.receive(wait=True) == [Failed("why")]
        with pytest.raises(ConnectionError):
            channel.receive(wait=False)


def test_commands_are_drained_before_a_step_and_an_abort_takes_effect_at_once(spawn):
    child = spawn(max_batch=2).children[0]
    channel = Channel(child.socket)
    assert isinstance(channel.receive(wait=True)[0], Ready)
    request = Request(1, [5, 6], 1000)
    too_long = Request(9, [5], 5000)
    batch = [request, replace(request, id=2), replace(request, id=3), Abort(2), Abort(77), too_long]
    child.socket.sendall(b"".join(map(encode, batch)))
    reports = channel.receive(wait=True)
    assert reports[0].new_requests == 4
    assert {o.id: o.finish for o in reports[0].outputs} == {1: None, 3: None, 9: "error"}

    child.socket.sendall(b"".join(map(encode, [Abort(1), Abort(3), too_long])))
    while not reports[-1].new_requests or len(reports) == 1:
        reports += channel.receive(wait=True)
    assert reports[-1].load == Load()
    assert all(o.finish is None for report in reports for o in report.outputs if o.id != 9)

    process = psutil.Process(child.pid)
    wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
    child.socket.close()
    wait_until(lambda: is_gone(process))
    assert child.reap() == "exited with status 0"


def test_a_forbidden_cpu_fails_the_start(spawn):
    child = spawn(cpu_sets=[[CPUS[0], 4000]]).children[0]
    (failed,) = Channel(child.socket).receive(wait=True)
    assert "may not run on CPUs [4000]" in failed.cause
