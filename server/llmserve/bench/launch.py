"""Runs a plan in a real `llmserve up`, for as long as it is being measured."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import uvloop

from llmserve.bench.server_process import CannotRun, ServerProcess
from llmserve.bench.target import Target, find_target
from llmserve_planner.plan import Plan
from llmserve_planner.plan_file import write_plan

_LLMSERVE = (sys.executable, "-P", "-c", "from llmserve.cli.main import main; main()")
# Loopback whatever LLMSERVE_HOST says. No refusals, so that layouts are compared under one load.
_UP_FLAGS = ("--host", "127.0.0.1", "--no-admission")
_TIMEOUT_S = 3600.0  # a first start may download and convert the model


@contextmanager
def serving(plan: Plan, temperature: float = 1.0) -> Iterator[Target]:
    """A server that cannot start leaves its log behind, and the error names it."""
    folder, keep_log = Path(tempfile.mkdtemp(prefix="llmserve-")), False
    try:
        write_plan(plan, folder / "plan.yaml")
        command = [*_LLMSERVE, "up", folder / "plan.yaml", *_UP_FLAGS]
        with closing(ServerProcess(command, {}, folder / "up.log", "", _TIMEOUT_S)) as server:
            server.wait_until_ready()
            yield uvloop.run(find_target(server.endpoint, temperature))
    except CannotRun:
        keep_log = True
        raise
    finally:
        if not keep_log:
            shutil.rmtree(folder)
