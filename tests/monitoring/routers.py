"""A real router whose instances are played by the test."""

import time

from llmserve.instance.backend import Capabilities
from llmserve.instance.messages import Load, Request
from llmserve.instance.wire import Report
from llmserve.router.router import Router
from tests.runtime.harness import make_plan

NAME = 'org/<img src=x> [bold]"a\\b"\x1b[2J\n'
TARGETS = {"ttft_s": 2.0, "tpot_s": 0.1}


def started(plan, block_tokens=32):
    router = Router(plan, NAME)
    for instance in router.instances:
        capabilities = Capabilities("played", True, True, block_tokens)
        instance.facts = {"pid": 1, "backend": "played"}
        router.attach(instance, lambda command: None, capabilities)
    return router


def small_router(**fields):
    return started(make_plan(cpu_sets=[[0], [1]], targets=TARGETS, **fields))


def large_router(cores=256, width=4):
    """Two sockets, eight cores to an L3, and the first four cores for the front end."""
    half = cores // 2
    groups = [
        {"socket": first // half, "node": first // half, "cpus": f"{first}-{first + 7}"}
        for first in range(0, cores, 8)
    ]
    plan = make_plan(
        cpu_sets=[f"{first}-{first + width - 1}" for first in range(8, cores - width + 1, width)],
        front_end_cpus="0-3",
        topology={"cpu_model": "made up", "cpu_family": "zen4", "groups": groups},
        targets=TARGETS,
    )
    return started(plan)


def submit(router, choices=1, age_s=0.0):
    return router.submit([Request(0, [1] * 10, 100)] * choices, time.monotonic() - age_s)


def report(router, index, *outputs, new_requests=0, **load):
    router.on_report(
        router.instances[index], Report(list(outputs), Load(**load), new_requests, 0.1)
    )
