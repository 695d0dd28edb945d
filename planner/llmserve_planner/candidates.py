"""Options with their sizes chosen, and the simulations that like ones share."""

from dataclasses import dataclass, field, replace

from llmserve_planner.deployment import Bounds, Deployment
from llmserve_planner.layouts import Layout
from llmserve_planner.load import Service
from llmserve_planner.options import Rung
from llmserve_planner.prospects import Hopes
from llmserve_planner.simulated_instance import Unit
from llmserve_planner.step_policy import KV_BLOCK_TOKENS, whole_blocks


@dataclass(frozen=True, eq=False)
class Candidate:
    """An option with its sizes chosen."""

    rung: Rung
    step_tokens: int
    deployment: Deployment
    rate_per_s: float | None

    @property
    def layout(self) -> Layout:
        return self.rung.option.layout

    @property
    def service(self) -> Service:
        """Under the planned load."""
        return self.deployment.serve(self.rate_per_s)

    @property
    def promise(self) -> Service:
        """What is held against the targets: under a rate, that has a margin."""
        return self.deployment.serve(self.rate_per_s, self.deployment.margin)

    @property
    def capacity_tokens_per_s(self) -> float:
        return self.deployment.capacity_tokens_per_s

    def missed(self, bounds: Bounds) -> str | None:
        return self.deployment.missed(bounds, self.rate_per_s)


@dataclass
class Workings:
    """What searches for one traffic can share, whatever their rates, targets and memory."""

    hopes: Hopes = field(default_factory=Hopes)
    _deployments: dict[tuple[Unit, ...], Deployment] = field(default_factory=dict)

    def deploy(self, rung: Rung, step_tokens: int) -> Deployment:
        option, (sizes, _) = rung.option, rung.sizes(step_tokens)
        sizing, front_end = option.roles[0].sizing, option.roles[0].seat.front_end
        units = {role: role.seat.sized(*own) for role, own in sizes.items()}
        # A pool that can never fill behaves like any larger one.
        slot = whole_blocks(sizing.traffic.longest) + 2 * KV_BLOCK_TOKENS
        alike = {
            role: replace(unit, kv_tokens=min(unit.kv_tokens, unit.max_batch * slot))
            for role, unit in units.items()
        }
        if (key := tuple(alike[role] for role in option.roles)) not in self._deployments:
            self._deployments[key] = Deployment(
                [units[role] for role in option.roles],
                sizing.traffic,
                front_end.least_request_s,
                front_end.transit_s,
            )
        return self._deployments[key]
