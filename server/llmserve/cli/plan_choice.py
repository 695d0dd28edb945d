"""The plan that `up` runs: a file, or one made from the flags."""

from pathlib import Path

from llmserve import hub
from llmserve.cli.models import weights_converted
from llmserve.cli.plan import plan_from_flags
from llmserve.cli.plan_flags import DEFAULT_PLAN, PlanFlags, find_interpreter
from llmserve.cli.plan_report import print_outcome
from llmserve.cli.speeds import cached_profile
from llmserve_planner.adoption import adopt_plan, topology_of
from llmserve_planner.errors import LlmserveError
from llmserve_planner.host_check import check_plan
from llmserve_planner.model_shape import ModelShape
from llmserve_planner.plan import Plan
from llmserve_planner.plan_file import read_plan
from llmserve_planner.topology import read_machine


def choose_plan(flags: PlanFlags, plan_file: Path | None) -> Plan:
    if plan_file and flags.given:
        raise LlmserveError(
            f"{', '.join(flags.given)} would make a new plan, but {plan_file} was given too. "
            "Leave out one or the other, or edit the file."
        )
    if flags.given or not (plan_file or DEFAULT_PLAN.exists()):
        outcome = plan_from_flags(flags, here=not flags.names_machine)
        if DEFAULT_PLAN.exists():
            print(f"Planning from the flags; {DEFAULT_PLAN} is not used.\n")
        print_outcome(outcome)
        print(flush=True)
        plan = _fit_to_host(outcome.plan) if outcome.plan.machine else outcome.plan
    else:
        plan = _fit_to_host(read_plan(plan_file or DEFAULT_PLAN))
    # The live page draws the cores from it.
    return plan.model_copy(update={"topology": plan.topology or topology_of(read_machine())})


def _fit_to_host(plan: Plan) -> Plan:
    plan = plan.model_copy(update={"backend_python": find_interpreter(plan.backend_python)})
    config = hub.fetch_config(plan.model)
    converted = weights_converted(plan.model, plan.weights)
    machine, profile = read_machine(), None
    # An unedited plan keeps its prediction, but its memory is checked with the measured sizes.
    if plan.predicted.basis == "measured" or plan.machine:
        profile = cached_profile(plan, ModelShape.from_config(config), machine)
    if plan.machine is None:
        return check_plan(plan, config, machine, profile, converted)
    adoption = adopt_plan(plan, config, machine, profile, converted)
    print(*adoption.notes, sep="\n", flush=True)
    return adoption.plan
