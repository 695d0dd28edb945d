"""The instances' processes: started where the plan says, and checked against the kernel."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llmserve.instance.backend import BackendConfig
from llmserve.instance.wire import Start, encode
from llmserve.launcher import memory
from llmserve.launcher.backends import KINDS, instance_command, instance_environment
from llmserve.launcher.child import Child
from llmserve.launcher.threads import confine
from llmserve.launcher.weights import MAPPED_NAME, WeightCopies
from llmserve_planner.plan import Plan
from llmserve_planner.units import format_ids


@dataclass(frozen=True)
class Placement:
    """Where a warm instance really is."""

    threads: int  # each one's mask lies within the instance's CPUs
    memory: str
    warnings: list[str]


class Fleet:
    def __init__(
        self, plan: Plan, model_dir: Path, on_progress: Callable[[int, int], None]
    ) -> None:
        """Get the weights ready. `on_progress` is called only if they must be converted."""
        self.plan = plan
        self.children: dict[int, Child] = {}
        self._model_dir = model_dir
        self._binds_memory = memory.has_several_nodes()
        self._unbound: dict[int, str | None] = {}
        self._weights: WeightCopies | None = None
        if KINDS[plan.backend].maps_weights:
            from llmserve.launcher.conversion import converted_weights  # it imports the engine

            path = converted_weights(model_dir, plan.weights, on_progress)
            node_sets = [part.memory_nodes for part in plan.instances if self._binds_memory]
            self._weights = WeightCopies(path, node_sets)

    def spawn(self, index: int) -> None:
        """Start an instance, without waiting for it to load."""
        plan, part = self.plan, self.plan.instances[index]
        path, fds = self._weights.for_nodes(part.memory_nodes) if self._weights else (None, ())
        # The process inherits the policy, so even its first page is on the right node.
        policy = (
            memory.memory_policy(part.memory_nodes, interleave=len(part.memory_nodes) > 1)
            if self._binds_memory
            else contextlib.nullcontext()
        )
        with policy as self._unbound[index]:
            child = Child(instance_command(plan), instance_environment(plan, part.cpus), fds)
            self.children[index] = child
        config = BackendConfig(
            model_dir=str(self._model_dir),
            weights=plan.weights,
            weights_path=path,
            kv_cache=plan.kv_cache,
            cpus=part.cpus,
            max_batch=part.max_batch,
            step_tokens=part.step_tokens,
            max_context=plan.max_context,
            kv_tokens=part.kv_tokens,
            prefix_cache=plan.prefix_cache,
            speculation=plan.speculation,
        )
        with contextlib.suppress(ConnectionError):  # its death is noticed by the reader
            child.socket.sendall(encode(Start(KINDS[plan.backend].class_path, config)))

    def verify(self, index: int) -> Placement:
        """Call it after warm-up, when the back end has started all its threads."""
        pid, part = self.children[index].pid, self.plan.instances[index]
        threads = len(confine(pid, part.cpus))
        if not self._binds_memory:
            return Placement(threads, "on the only node", [])
        nodes = memory.policy_nodes(pid)
        if nodes != sorted(part.memory_nodes):
            reason = self._unbound[index] or "the back end has changed its memory policy"
            return Placement(threads, "unbound", [f"memory is unbound: {reason}"])
        warnings = []
        placed = memory.mapped_bytes_by_node(pid, MAPPED_NAME)
        if stray := {node: size for node, size in placed.items() if node not in nodes}:
            warnings.append(
                f"{sum(stray.values()) / sum(placed.values()):.0%} of the weights lie on node "
                f"{format_ids(sorted(stray))}, which slows decoding: its own nodes are short of "
                "memory"
            )
        where = "bound to node" if len(nodes) == 1 else "interleaved over nodes"
        weights = f", weights on {format_ids(sorted(placed))}" if placed else ""
        return Placement(threads, f"{where} {format_ids(nodes)}{weights}", warnings)

    def close(self) -> None:
        for child in self.children.values():
            child.kill()  # all first, so that they give their memory back side by side
        for child in self.children.values():
            child.reap()
            child.socket.close()
        if self._weights:
            self._weights.close()
