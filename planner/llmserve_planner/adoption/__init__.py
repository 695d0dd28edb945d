"""Moves a plan that was made for a kind of machine onto the real one, however that is numbered."""

from llmserve_planner.adoption.adopt import Adoption, adopt_plan
from llmserve_planner.adoption.record import for_machine, is_family, topology_of

__all__ = ["Adoption", "adopt_plan", "for_machine", "is_family", "topology_of"]
