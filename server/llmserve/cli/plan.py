"""`llmserve plan`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from llmserve.cli.models import resolve_model, weights_converted
from llmserve.cli.plan_flags import DEFAULT_MODEL, DEFAULT_PLAN, PlanFlags, with_plan_flags
from llmserve.cli.plan_report import print_outcome
from llmserve.cli.topology import JsonFlag, SysrootOption
from llmserve_planner.plan_file import write_plan
from llmserve_planner.planner import Outcome, make_plan
from llmserve_planner.topology import read_machine


def plan_from_flags(flags: PlanFlags, sysroot: Path | None = None) -> Outcome:
    machine = read_machine(sysroot)
    model, config = resolve_model(DEFAULT_MODEL if flags.model is None else flags.model)
    request = flags.request(model)
    converted = sysroot is None and weights_converted(model, request.weight_format)
    return make_plan(request, config, machine, converted=converted)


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
    outcome = plan_from_flags(flags, sysroot)
    write_plan(outcome.plan, output)
    if as_json:
        print(outcome.plan.model_dump_json(indent=2))
        for note in outcome.notes:
            print(note, file=sys.stderr)
    else:
        print_outcome(outcome)
        argument = "" if output == DEFAULT_PLAN else f" {shlex.quote(str(output))}"
        print(f"\nWrote {output}. Serve it with: llmserve up{argument}")
