"""The `llmserve` command."""

import sys

import typer

from llmserve_planner.errors import LlmserveError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def llmserve() -> None:
    """An LLM inference server for CPUs, with a planner."""


def main() -> None:
    try:
        app()
    except LlmserveError as error:
        sys.exit(f"llmserve: {error}")
