"""`llmserve up`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from llmserve.api.settings import HttpSettings
from llmserve.cli.plan_choice import choose_plan
from llmserve.cli.plan_flags import DEFAULT_PLAN, PlanFlags, with_plan_flags
from llmserve_planner.errors import LlmserveError
from llmserve_planner.plan_file import write_plan


@with_plan_flags
def up(
    flags: PlanFlags,
    plan_file: Annotated[
        Path | None, Argument(metavar="PLAN", help=f"[default: {DEFAULT_PLAN}, if it exists]")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save the plan that is run.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="LLMSERVE_API_KEY", help="Require this bearer token."),
    ] = None,
    served_model_name: Annotated[
        str | None, Option(metavar="NAME", help="The model's name in the API.")
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template to use in place of the model's.")
    ] = None,
    allow_control_tokens: Annotated[
        bool,
        Option("--allow-control-tokens", help="Let messages' text spell the model's own tokens."),
    ] = False,
    record_trace: Annotated[
        Path | None,
        Option(metavar="FILE", help="Add each request's time and lengths (no text) to this CSV."),
    ] = None,
) -> None:
    """Serve a plan. Given planning flags, or no plan at all, plan first."""
    if api_key is not None and not api_key.strip():
        raise LlmserveError("The API key is empty. Give a key, or leave --api-key out.")
    if output and record_trace and output.resolve() == record_trace.resolve():
        raise LlmserveError(f"-o and --record-trace both name {output}. Give each its own file.")
    plan = choose_plan(flags, plan_file)
    if output:
        write_plan(plan, output)
    from llmserve.cli.live import serve  # the HTTP stack, which no other command needs

    settings = HttpSettings(
        host, port, api_key, served_model_name, chat_template, allow_control_tokens, record_trace
    )
    serve(plan, settings)
