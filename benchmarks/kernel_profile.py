"""Where a step's time goes, kernel by kernel, beside this machine's limits."""

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from benchmarks import command_line
from benchmarks.models import SMOLLM
from llmserve._kernels import BLOCK_TOKENS, Team
from llmserve.models.decoder import Model
from llmserve.models.layers import Activations, Attend, Multiply, Recur, Route
from llmserve.models.step import Chunk
from llmserve.weights.cache import ensure_converted
from llmserve.weights.file import WeightFile
from llmserve.weights.hub import fetch_model
from llmserve.weights.loading import LoadedWeights, array_name
from llmserve_planner.formats import WEIGHTS
from llmserve_planner.model.spec import Attention, Experts, Linear, LinearAttention, Mlp

Cost = tuple[float, float]

FEWEST_ROUNDS = 3  # of the step and then the limits
DEFAULT_STEPS = ["1x1@128", "16x1@192", "1x512@0", "1x1@4096", "1x256@3840"]


class TimedWeights(LoadedWeights):
    """Notes each kernel's seconds, the bytes that it must read, and its multiply-adds."""

    work: defaultdict[str, NDArray[np.float64]]
    chunks: list[Chunk]

    def timed(
        self, name: str, kernel: Callable[..., None], cost: Callable[..., Cost]
    ) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            start_s = time.perf_counter()
            kernel(*arguments)
            end_s = time.perf_counter()
            self.work[name] += (end_s - start_s, *cost(*arguments))
            self.work["counting"][0] += time.perf_counter() - end_s

        return call

    def linear(self, layer: int | None, spec: Linear) -> Multiply:
        read = self._file[f"{array_name(layer, spec.name)}.weights"].nbytes
        kernel = super().linear(layer, spec)
        return self.timed(
            spec.name, kernel, lambda x, out, rows, add: (read, rows * spec.parameters)
        )

    def experts(self, layer: int, spec: Experts) -> Route:
        def size(mlp: Mlp | None, index: int) -> Cost:
            matrices = mlp.matrices if mlp else ()
            read = sum(self._file[f"{layer}.{one.name}.{index}.weights"].nbytes for one in matrices)
            return read, sum(one.parameters for one in matrices)

        (read, macs), shared = size(spec.each, 0), size(spec.shared, spec.count)

        def cost(
            x: Activations, logits: Activations, out: Activations, rows: int, add: bool
        ) -> Cost:
            chosen = np.argsort(-logits.array[:rows, : spec.count])[:, : spec.active]
            return len(np.unique(chosen)) * read + shared[0], chosen.size * macs + rows * shared[1]

        return self.timed("experts", super().experts(layer, spec), cost)

    def attention(self, layer: int, spec: Attention) -> Attend:
        cache = self.kv_caches[layer if spec.kv_layer is None else spec.kv_layer]

        def cost(*_: object) -> Cost:
            start, tokens = self.chunks[0].position, len(self.chunks[0].tokens)
            seen = np.arange(start + 1, start + tokens + 1).clip(max=spec.window or start + tokens)
            read = cache[0].nbytes / BLOCK_TOKENS * min(start + tokens, seen[0] + tokens)
            return len(self.chunks) * read, len(self.chunks) * seen.sum() * 2 * spec.out.inputs

        return self.timed("attention", super().attention(layer, spec), cost)

    def linear_attention(self, layer: int, spec: LinearAttention) -> Recur:
        def cost(*_: object) -> Cost:
            tokens = sum(len(chunk.tokens) for chunk in self.chunks)
            return len(self.chunks) * 2 * 4 * spec.state_values, tokens * 4 * spec.state_values

        return self.timed("delta rule", super().linear_attention(layer, spec), cost)


def step(text: str) -> tuple[int, int, int]:
    sequences, tokens, context = map(int, text.replace("x", "@").split("@"))
    if min(sequences, tokens) < 1 or context < 0:
        raise ValueError(text)
    return sequences, tokens, context


def time_step(
    model: Model, weights: TimedWeights, chunks: list[Chunk]
) -> dict[str, NDArray[np.float64]]:
    weights.work, weights.chunks = defaultdict(lambda: np.zeros(3)), chunks
    start_s = time.perf_counter()
    model.logits(model.forward(chunks))
    total_s = time.perf_counter() - start_s - weights.work.pop("counting")[0]
    kernels = np.sum(list(weights.work.values()), axis=0)
    other = np.array([total_s - kernels[0], 0, 0])
    return weights.work | {"other": other, "all": kernels + other}


def profile(options: argparse.Namespace, sequences: int, tokens: int, context: int) -> None:
    cpus = options.cpus
    folder = fetch_model(SMOLLM.get(options.model, options.model))
    path = ensure_converted(folder, options.weights)
    file, file_bytes = WeightFile(path), np.memmap(path, mode="r")
    kv_cache = WEIGHTS[options.weights].kv_cache
    threads = Team(cpus)
    blocks = -(-(context + tokens) // BLOCK_TOKENS)
    weights = TimedWeights(file, threads, kv_cache, sequences * blocks, state_slots=sequences)
    model = weights.model(sequences * tokens, sequences)
    for cache in weights.kv_caches.values():
        cache.fill(0x3C)  # ordinary numbers; pages never written would all be one cached page
    ids = np.random.default_rng(0).integers(model.spec.vocab, size=(sequences, tokens)).tolist()
    chunks = [
        Chunk(ids[index], context, range(index * blocks, (index + 1) * blocks), 1)
        for index in range(sequences)
    ]
    time_step(model, weights, chunks)  # maps the weights
    runs, read_rates, peaks = list[dict[str, NDArray[np.float64]]](), [], []
    deadline_s = time.monotonic() + options.seconds
    while len(runs) < FEWEST_ROUNDS or time.monotonic() < deadline_s:
        runs.append(time_step(model, weights, chunks))
        peaks.append(threads.multiply_rate())
        read_rates.append(threads.read_rates(file_bytes))
    bandwidth, peak = np.median(read_rates, axis=0).max(), statistics.median(peaks)

    print(
        f"\n{sequences} x {tokens} tokens after {context}, median of {len(runs)}; "
        f"limits {bandwidth / 1e9:.1f} GB/s and {peak / 1e9:.0f} GMAC/s"
    )
    print("kernel            ms   of step   of bandwidth   of int8 peak")
    work = {name: np.median([run[name] for run in runs], axis=0) for name in runs[0]}
    for name, (time_s, read, multiplied) in work.items():
        print(
            f"{name:10}{time_s * 1e3:10.2f}{time_s / work['all'][0]:10.1%}"
            f"{read / time_s / bandwidth:15.0%}{multiplied / time_s / peak:15.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="1.7B", help=f"hub id, folder, {', '.join(SMOLLM)}")
    parser.add_argument("--weights", choices=("int8", "int4", "bf16"), default="int8")
    parser.add_argument("--cpus", type=int, nargs="+", default=sorted(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=10, help="spent on each kind of step")
    parser.add_argument(
        "--steps",
        type=step,
        nargs="+",
        default=[step(text) for text in DEFAULT_STEPS],
        help=f"SEQUENCESxTOKENS@CONTEXT (default: {' '.join(DEFAULT_STEPS)})",
    )
    options = parser.parse_args()
    os.sched_setaffinity(0, options.cpus[:1])
    # As in an instance. An int4 model's embedding would wake BLAS threads, which spin on our cores.
    threadpool_limits(1)
    for kind in options.steps:
        profile(options, *kind)


if __name__ == "__main__":
    command_line.run(main)
