"""The `llmserve` command."""

import io
import sys

import typer

from llmserve.cli.accuracy import accuracy
from llmserve.cli.bench import bench
from llmserve.cli.capacity import capacity
from llmserve.cli.doctor import doctor
from llmserve.cli.install import install
from llmserve.cli.plan import plan
from llmserve.cli.status import status
from llmserve.cli.sweep import sweep
from llmserve.cli.topology import topology
from llmserve.cli.up import up
from llmserve_planner.errors import LlmserveError

app = typer.Typer(
    help="An LLM inference server for CPUs, with a planner.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(topology)
app.command()(plan)
app.command()(up)
app.command()(status)
app.command()(capacity)
app.command()(bench)
app.command()(sweep)
app.command()(doctor)
app.command()(install)
app.command()(accuracy)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A user's name for a model or a machine may be beyond the locale, and JSON must keep it.
        encoding = "utf-8" if "--json" in sys.argv else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        app()
    except LlmserveError as error:
        sys.exit(f"llmserve: {error}")
