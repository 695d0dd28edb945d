"""Sends requests to instances and their outputs back. It sees token ids only."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from llmserve.instance.backend import Capabilities
from llmserve.instance.messages import Output, Request
from llmserve.instance.wire import Command, Report
from llmserve.router.errors import Overloaded, Unavailable
from llmserve.router.instance import Instance
from llmserve.router.metrics import Meter, Metrics
from llmserve.router.pace import Pace
from llmserve.router.prefixes import block_hashes
from llmserve.router.recent import summarise
from llmserve.router.recording import Outcome, Recording
from llmserve.router.stream import Stream
from llmserve_planner.plan import Plan
from llmserve_planner.route_policy import Candidate, choose_instance

MAX_DEATHS = 3  # a request that has seen so many instances die may be what kills them
RESTART_WAIT_S = 120.0
_OUTCOMES: dict[str, Outcome] = {"abort": "aborted", "error": "failed"}


class Router:
    """The API calls `submit`; the launcher calls `attach`, `on_report` and `detach`.

    Everything runs on one event loop and nothing awaits, so there are no locks.
    """

    capabilities: Capabilities  # known once an instance has attached

    def __init__(self, plan: Plan, model_name: str, recording: Recording | None = None) -> None:
        self.max_context = plan.max_context
        self.instances = [Instance(index, part) for index, part in enumerate(plan.instances)]
        self._plan = plan
        self._plan_fields = plan.model_dump(mode="json")
        self._metrics = Metrics(model_name, plan.max_context)
        self._meters = [Meter(self._metrics, instance) for instance in self.instances]
        self._recording = recording
        self._pace = Pace(plan)
        self._numbers = itertools.count(1)
        self._homes: dict[Stream, Instance] = {}  # where each live stream is, or was last
        self._parked: dict[Stream, asyncio.TimerHandle] = {}  # until an instance is ready
        self._started_s = time.monotonic()

    def submit(self, requests: Sequence[Request], arrived_s: float) -> list[Stream]:
        ready = self._ready()
        with_room = [instance for instance in ready if not instance.full]
        if not with_room:
            self._metrics.refused.inc()
            if self._recording:
                self._recording.add(arrived_s, len(requests[0].prompt), 0, "refused")
            if not ready:
                raise Unavailable("No instance is ready. Try again shortly; see /status for why.")
            raise Overloaded(
                "Every instance's queue is full. Try again later, or send fewer requests at once.",
                retry_after_s=max(1.0, self._pace.request_s),
            )
        numbered = [replace(request, id=next(self._numbers)) for request in requests]
        streams = [Stream(request, arrived_s, self._on_close) for request in numbered]
        for stream in streams:
            self._dispatch(stream, with_room)
        return streams

    def healthy(self) -> bool:
        return bool(self._ready())

    def metrics_text(self) -> bytes:
        return self._metrics.text()

    def status(self) -> dict[str, Any]:
        now_s = time.monotonic()
        instances = [
            {
                "index": instance.index,
                "state": instance.state,
                "cpus": instance.plan.cpus,
                "memory_nodes": instance.plan.memory_nodes,
                "max_batch": instance.plan.max_batch,
                **instance.facts,
                "running": instance.load.running,
                "waiting": instance.waiting,
                "kv_usage": instance.load.kv_usage,
                **meter.totals,
                "measured": summarise([meter.recent], now_s),
            }
            for instance, meter in zip(self.instances, self._meters, strict=True)
        ]
        counts = ("running", "waiting", *self._meters[0].totals)
        return {
            "pid": os.getpid(),
            "model": self._metrics.model_name,
            "weights": self._plan.weights,
            "max_context": self.max_context,
            "uptime_s": now_s - self._started_s,
            **{name: sum(instance[name] for instance in instances) for name in counts},
            "measured": summarise([meter.recent for meter in self._meters], now_s),
            "predicted": self._plan.predicted.model_dump(),
            "workload": self._plan.workload.model_dump(),
            "plan": self._plan_fields,
            "recording": self._recording.status() if self._recording else None,
            "instances": instances,
        }

    def attach(
        self, instance: Instance, send: Callable[[Command], None], capabilities: Capabilities
    ) -> None:
        """Start to use an instance whose process is ready."""
        self.capabilities = capabilities
        instance.connect(send, capabilities)
        while self._parked:
            stream = next(iter(self._parked))
            self._parked.pop(stream).cancel()
            self._dispatch(stream, [instance])

    def on_report(self, instance: Instance, report: Report) -> None:
        if instance.state != "ready":
            return
        now_s = time.monotonic()
        meter, before = self._meters[instance.index], instance.load
        instance.update(report)
        self._pace.observe_step(before, report)
        for output in report.outputs:
            stream = instance.streams.get(output.id)
            if stream is None:  # closed while this step ran
                continue
            if output.finish != "error":
                if stream.unqueued and stream.first_output_s is None:
                    tokens = len(stream.request.prompt) - output.cached_tokens
                    cpus = len(instance.plan.cpus)
                    self._pace.observe_prefill(tokens, now_s - stream.arrived_s, cpus)
                meter.output(stream, output, now_s)
            stream.push(output, now_s)
            if output.finish:
                del instance.streams[output.id]
                self._retire(stream, output.finish)
        meter.step(now_s, report.step_s, report.load.preemptions - before.preemptions)

    def detach(self, instance: Instance, cause: str) -> None:
        """Move the streams of an instance that has died, or keep them until one is ready."""
        if instance.state != "ready":
            return
        self._meters[instance.index].restart()
        for stream in instance.disconnect("restarting"):
            stream.deaths += 1
            lost = f"The instance serving this request {cause}"
            if stream.deaths >= MAX_DEATHS:
                self._fail(stream, f"{lost}, and so did each one before it. See the server's log.")
            elif ready := self._ready():
                self._dispatch(stream, ready)
            else:
                self._parked[stream] = asyncio.get_running_loop().call_later(
                    RESTART_WAIT_S, self._fail, stream, f"{lost} and is not back yet. Try later."
                )

    def give_up_waiting(self, message: str) -> None:
        """End the streams that were waiting for a restart."""
        for stream in list(self._parked):
            self._fail(stream, message)

    def close(self) -> None:
        """End every stream, and refuse new ones."""
        for instance in self.instances:
            instance.disconnect("stopped")
        for stream in list(self._homes):
            self._fail(stream, "The server is shutting down. Send the request again later.")

    def _ready(self) -> list[Instance]:
        return [instance for instance in self.instances if instance.state == "ready"]

    def _dispatch(self, stream: Stream, instances: list[Instance]) -> None:
        request = stream.remainder()
        hashes = self._hashes(request.prompt)
        reusable = [] if request.prompt_logprobs else hashes  # scoring computes every position
        candidates = [self._candidate(instance, request, reusable) for instance in instances]
        choice = choose_instance(candidates)
        instance, candidate = instances[choice], candidates[choice]
        has_room = candidate.kv_has_room and candidate.requests < candidate.max_batch
        stream.unqueued = has_room and not (candidate.queued_tokens or stream.deaths)
        self._homes[stream] = instance
        instance.last_chosen = next(self._numbers)
        instance.add(stream, request, candidate.prefill_tokens)
        instance.seen.add(hashes)

    def _candidate(self, instance: Instance, request: Request, hashes: list[int]) -> Candidate:
        cached_tokens = instance.seen.count_leading(hashes) * self.capabilities.prefix_block_tokens
        prefill_tokens = len(request.prompt) - cached_tokens
        return Candidate(
            prefill_tokens=prefill_tokens,
            queued_tokens=instance.queued_tokens,
            requests=len(instance.streams),
            max_batch=instance.plan.max_batch,
            kv_has_room=prefill_tokens <= instance.free_kv_tokens,
            prefill_tokens_per_s=self._pace.prefill_tokens_per_s(len(instance.plan.cpus)),
            step_s=self._pace.step_s,
            request_s=self._pace.request_s,
            last_chosen=instance.last_chosen,
        )

    def _hashes(self, tokens: list[int]) -> list[int]:
        block_tokens = self.capabilities.prefix_block_tokens
        if not block_tokens or len(self.instances) == 1:
            return []
        return block_hashes(tokens[:-1], block_tokens)  # a last token's KV is never reused

    def _on_close(self, stream: Stream, finished: bool) -> None:
        if stream not in self._parked:
            self._homes[stream].abort(stream.request.id)
        self._retire(stream, "stop" if finished else "abort")

    def _fail(self, stream: Stream, message: str) -> None:
        stream.push(Output(stream.request.id, [], "error", error=message), time.monotonic())
        self._retire(stream, "error")

    def _retire(self, stream: Stream, reason: str) -> None:
        instance = self._homes.pop(stream)
        if timer := self._parked.pop(stream, None):
            timer.cancel()
        self._meters[instance.index].end(stream, reason)
        if self._recording:
            lengths = len(stream.request.prompt), len(stream.generated)
            self._recording.add(stream.arrived_s, *lengths, _OUTCOMES.get(reason, "finished"))
        if reason != "error" and stream.first_output_s is not None:
            self._pace.observe_request(stream.last_output_s - stream.first_output_s)
            instance.seen.add(self._hashes(stream.request.prompt + stream.generated))
