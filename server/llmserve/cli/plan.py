"""`llmserve plan`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from llmserve.cli.backend_choice import choose_backend
from llmserve.cli.models import resolve_model, weights_converted
from llmserve.cli.plan_flags import DEFAULT_MODEL, DEFAULT_PLAN, PlanFlags, with_plan_flags
from llmserve.cli.plan_machine import plan_for_machine
from llmserve.cli.plan_report import print_outcome
from llmserve.cli.speeds import Speeds
from llmserve.cli.topology import JsonFlag, SysrootOption
from llmserve_planner.errors import LlmserveError
from llmserve_planner.plan_file import write_plan
from llmserve_planner.planner import Outcome, make_plan
from llmserve_planner.request import PlanRequest


def plan_from_flags(flags: PlanFlags, sysroot: Path | None = None, here: bool = True) -> Outcome:
    """`here`: the plan is to run on this machine, whichever one a profile was saved on."""
    if flags.names_machine and here:
        raise LlmserveError(
            "This command measures the machine that it runs on. Leave out --machine."
        )
    model, config = resolve_model(DEFAULT_MODEL if flags.model is None else flags.model)
    if flags.names_machine:
        return plan_for_machine(flags, model, config, sysroot)
    request = flags.request(model)
    speeds = Speeds(flags, sysroot, here)

    def plan_with(request: PlanRequest) -> Outcome:
        converted = speeds.local and weights_converted(model, request.weight_format)
        profile = speeds.profile(request, config)
        return make_plan(request, config, speeds.machine, profile, converted)

    if flags.backend == "auto":
        outcome = choose_backend(request, config, plan_with)
    else:
        outcome = plan_with(speeds.complete(request))
    speeds.save(outcome.footprint.profile)
    return outcome


@with_plan_flags
def plan(
    flags: PlanFlags,
    sysroot: SysrootOption = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where the plan goes.")
    ] = DEFAULT_PLAN,
    as_json: JsonFlag = False,
) -> None:
    """Choose instances, batch sizes and KV pools for a model and a machine."""
    outcome = plan_from_flags(flags, sysroot, here=False)
    write_plan(outcome.plan, output)
    if as_json:
        print(outcome.plan.model_dump_json(indent=2))
        for note in outcome.notes:
            print(note, file=sys.stderr)
    else:
        print_outcome(outcome)
        argument = "" if output == DEFAULT_PLAN else f" {shlex.quote(str(output))}"
        where = f"Copy it to {outcome.plan.machine}, and serve" if outcome.plan.machine else "Serve"
        print(f"\nWrote {output}. {where} it with: llmserve up{argument}")
