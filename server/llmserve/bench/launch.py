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
_TIMEOUT_S = 3600.0  # a first start may download and convert the model


def start(plan: Plan, folder: Path, *flags: str) -> ServerProcess:
    """On loopback, whatever LLMSERVE_HOST says. The plan and up.log go into `folder`."""
    write_plan(plan, folder / "plan.yaml")
    command = [*_LLMSERVE, "up", folder / "plan.yaml", "--host", "127.0.0.1", *flags]
    return ServerProcess(command, {}, folder / "up.log", "", _TIMEOUT_S)


@contextmanager
def serving(plan: Plan, temperature: float = 1.0, admission: bool = False) -> Iterator[Target]:
    """Without admission, layouts are compared under one load.

    A server that cannot start leaves its log behind, and the error names it.
    """
    folder, keep_log = Path(tempfile.mkdtemp(prefix="llmserve-")), False
    try:
        with closing(start(plan, folder, *([] if admission else ["--no-admission"]))) as server:
            server.wait_until_ready()
            yield uvloop.run(find_target(server.endpoint, temperature))
    except CannotRun:
        keep_log = True
        raise
    finally:
        if not keep_log:
            shutil.rmtree(folder)
