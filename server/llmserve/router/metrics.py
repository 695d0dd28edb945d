"""Prometheus metrics. Names, labels and buckets are vLLM's, so that its dashboards work."""

from collections.abc import Callable, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from llmserve.instance.messages import Output
from llmserve.router.instance import Instance
from llmserve.router.recent import Recent
from llmserve.router.stream import Stream

# fmt: off
_TTFT_BUCKETS_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5,
                   7.5, 10, 20, 40, 80, 160, 640, 2560)
_TOKEN_BUCKETS_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5,
                    10, 20, 40, 80)
_REQUEST_BUCKETS_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480,
                      960, 1920, 7680)
# fmt: on
_LABELS = ("model_name", "engine")
_END_REASONS = ("stop", "length", "abort", "error")


class Metrics:
    """The server's registry. Each metric is declared once, and has a series for each instance."""

    def __init__(self, model_name: str, max_context: int) -> None:
        self._registry = registry = CollectorRegistry()
        self.model_name = model_name
        steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
        lengths = [tokens for tokens in steps if tokens <= max_context]

        def counter(name: str, meaning: str, labels: Sequence[str] = _LABELS) -> Counter:
            return Counter(name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"vllm:{name}", meaning, _LABELS, registry=registry, buckets=buckets)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, _LABELS, registry=registry)

        self.gauges: dict[Gauge, Callable[[Instance], float]] = {
            gauge("vllm:num_requests_running", "Requests in the batch."): lambda i: i.load.running,
            gauge("vllm:num_requests_waiting", "Requests in the queue."): lambda i: i.waiting,
            gauge("vllm:kv_cache_usage_perc", "KV in use, 0 to 1."): lambda i: i.load.kv_usage,
            gauge("llmserve:instance_ready", "1 while it serves."): lambda i: i.state == "ready",
        }
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached or not.")
        self.output_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.cache_queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up.")
        self.cache_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found cached.")
        self.preemptions = counter("vllm:num_preemptions", "Requests put back for want of KV.")
        self.ended = counter(
            "vllm:request_success", "Requests ended.", (*_LABELS, "finished_reason")
        )
        self.restarts = counter("llmserve:instance_restarts", "Deaths of the instance's process.")
        self.moves = counter("llmserve:requests_moved", "Streams that went on elsewhere.")
        refused = counter("llmserve:requests_refused", "429s and 503s.", ("model_name", "reason"))
        self._refused = {
            why: refused.labels(model_name, why) for why in ("overloaded", "unavailable")
        }
        self.refusals = dict.fromkeys(self._refused, 0)
        self.refused = self._refused["overloaded"]
        self.ttft = histogram(
            "time_to_first_token_seconds", "From arrival to first token.", _TTFT_BUCKETS_S
        )
        self.gap = histogram("inter_token_latency_seconds", "Between outputs.", _TOKEN_BUCKETS_S)
        self.tpot = histogram(
            "request_time_per_output_token_seconds", "Mean, by request.", _TOKEN_BUCKETS_S
        )
        self.latency = histogram(
            "e2e_request_latency_seconds", "From arrival to last token.", _REQUEST_BUCKETS_S
        )
        self.prompt_length = histogram("request_prompt_tokens", "Prompt lengths.", lengths)
        self.output_length = histogram("request_generation_tokens", "Reply lengths.", lengths)

    def refuse(self, reason: str) -> None:
        self._refused[reason].inc()
        self.refusals[reason] += 1

    def text(self) -> bytes:
        return generate_latest(self._registry)


class Meter:
    """Records one instance's work. Its series are looked up once, as tokens must be cheap."""

    def __init__(self, metrics: Metrics, instance: Instance) -> None:
        labels = (metrics.model_name, str(instance.index))
        for gauge, read in metrics.gauges.items():
            gauge.labels(*labels).set_function(partial(read, instance))
        self.recent = Recent()
        self.totals = dict.fromkeys(
            ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "restarts", "moved"), 0
        )
        self._prompt_tokens = metrics.prompt_tokens.labels(*labels)
        self._output_tokens = metrics.output_tokens.labels(*labels)
        self._cache_queries = metrics.cache_queries.labels(*labels)
        self._cache_hits = metrics.cache_hits.labels(*labels)
        self._preemptions = metrics.preemptions.labels(*labels)
        self._restarts = metrics.restarts.labels(*labels)
        self._moves = metrics.moves.labels(*labels)
        self._ended = {reason: metrics.ended.labels(*labels, reason) for reason in _END_REASONS}
        self._ttft = metrics.ttft.labels(*labels)
        self._gap = metrics.gap.labels(*labels)
        self._tpot = metrics.tpot.labels(*labels)
        self._latency = metrics.latency.labels(*labels)
        self._prompt_length = metrics.prompt_length.labels(*labels)
        self._output_length = metrics.output_length.labels(*labels)
        self._step_prompt_tokens = self._step_output_tokens = 0

    def output(self, stream: Stream, output: Output, now_s: float) -> None:
        """Call it before the stream takes the output."""
        self._step_output_tokens += len(output.tokens)
        if stream.first_output_s is not None:
            self._gap.observe(now_s - stream.last_output_s)
            return
        prompt_tokens = len(stream.request.prompt)
        self._ttft.observe(now_s - stream.arrived_s)
        self.recent.ttft_s.append(now_s - stream.arrived_s)
        self._prompt_tokens.inc(prompt_tokens)
        self._cache_queries.inc(prompt_tokens)
        self._cache_hits.inc(output.cached_tokens)
        self.totals["prompt_tokens"] += prompt_tokens
        self.totals["cached_tokens"] += output.cached_tokens
        self._step_prompt_tokens += prompt_tokens - output.cached_tokens

    def step(self, now_s: float, step_s: float, preemptions: int) -> None:
        """Call it after the step's outputs."""
        self.recent.add_step(now_s, step_s, self._step_prompt_tokens, self._step_output_tokens)
        self._output_tokens.inc(self._step_output_tokens)
        self.totals["output_tokens"] += self._step_output_tokens
        self._step_prompt_tokens = self._step_output_tokens = 0
        if preemptions:
            self._preemptions.inc(preemptions)

    def end(self, stream: Stream, reason: str) -> None:
        self._ended[reason].inc()
        self.totals["requests"] += 1
        if reason in ("abort", "error") or stream.first_output_s is None:
            return
        self._latency.observe(stream.last_output_s - stream.arrived_s)
        self._prompt_length.observe(len(stream.request.prompt))
        self._output_length.observe(len(stream.generated))
        if len(stream.generated) > 1:
            tpot_s = (stream.last_output_s - stream.first_output_s) / (len(stream.generated) - 1)
            self._tpot.observe(tpot_s)
            self.recent.tpot_s.append(tpot_s)

    def restart(self) -> None:
        self._restarts.inc()
        self.totals["restarts"] += 1

    def moved(self) -> None:
        self._moves.inc()
        self.totals["moved"] += 1
