"""`llmserve up`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from llmserve import hub
from llmserve.cli.models import weights_converted
from llmserve.cli.plan import plan_from_flags
from llmserve.cli.plan_flags import DEFAULT_PLAN, PlanFlags, find_interpreter, with_plan_flags
from llmserve.cli.plan_report import print_outcome
from llmserve_planner.errors import LlmserveError
from llmserve_planner.host_check import check_plan
from llmserve_planner.plan import Plan
from llmserve_planner.plan_file import read_plan, write_plan
from llmserve_planner.topology import read_machine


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
) -> None:
    """Serve a plan. Given planning flags, or no plan at all, plan first."""
    if api_key is not None and not api_key.strip():
        raise LlmserveError("The API key is empty. Give a key, or leave --api-key out.")
    plan = _choose_plan(flags, plan_file)
    if output:
        write_plan(plan, output)
    from llmserve.cli.live import serve  # the HTTP stack, which no other command needs

    serve(plan, host, port, api_key, served_model_name, chat_template, allow_control_tokens)


def _choose_plan(flags: PlanFlags, plan_file: Path | None) -> Plan:
    if plan_file and flags.given:
        raise LlmserveError(
            f"{', '.join(flags.given)} would make a new plan, but {plan_file} was given too. "
            "Leave out one or the other, or edit the file."
        )
    if flags.given or not (plan_file or DEFAULT_PLAN.exists()):
        outcome = plan_from_flags(flags)
        if DEFAULT_PLAN.exists():
            print(f"Planning from the flags; {DEFAULT_PLAN} is not used.\n")
        print_outcome(outcome)
        print(flush=True)
        return outcome.plan
    plan = read_plan(plan_file or DEFAULT_PLAN)
    plan = plan.model_copy(update={"backend_python": find_interpreter(plan.backend_python)})
    config = hub.fetch_config(plan.model)
    converted = weights_converted(plan.model, plan.weights)
    return check_plan(plan, config, read_machine(), converted=converted)
