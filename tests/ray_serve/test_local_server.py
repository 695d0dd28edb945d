"""A replica's `llmserve up`, as a real process."""

import asyncio
import subprocess
import sys

import httpx
import psutil
import pytest

from llmserve.ray_serve.arguments import read_arguments
from llmserve.ray_serve.local_server import LocalServer
from llmserve_planner.errors import LlmserveError
from llmserve_planner.plan_file import write_plan
from tests.runtime.harness import is_gone, make_plan, wait_until

REPLICA = """
import asyncio, sys
from llmserve.ray_serve.local_server import LocalServer

async def replica():
    print("url", await LocalServer(sys.argv[1:]).url(), flush=True)
    await asyncio.Event().wait()

asyncio.run(replica())
"""


def test_it_serves_and_dies_with_its_replica(tiny_dir, tmp_path):
    write_plan(make_plan(tiny_dir), tmp_path / "plan.yaml")
    given = {"replicas": 1, "plan": str(tmp_path / "plan.yaml"), "log-format": "json"}
    command = [sys.executable, "-c", REPLICA, *read_arguments(given).up_arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as replica:
        try:
            url = next(line.split()[1] for line in replica.stdout if line.startswith("url "))
            assert httpx.get(f"{url}/health", trust_env=False).status_code == 200
            family = psutil.Process(replica.pid).children(recursive=True)
        finally:
            replica.kill()
    assert len(family) >= 2  # the launcher and an instance
    wait_until(lambda: all(map(is_gone, family)))


def test_a_failed_start_gives_the_reason(tmp_path):
    async def start():
        server = LocalServer([str(tmp_path / "absent.yaml")])
        try:
            await server.url()
        finally:
            await server.stop()

    with pytest.raises(LlmserveError, match=r"(?s)exited with status 1.*absent\.yaml"):
        asyncio.run(start())
