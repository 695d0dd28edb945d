"""Mean KL divergence from float32 transformers, for llama.cpp's formats and for ours."""

import argparse
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from benchmarks import command_line
from benchmarks.engines import ik_llama_cpp, llama_cpp
from benchmarks.llama_logits import llama_logits
from benchmarks.models import MODEL_HELP, SMOLLM, Model, load_model
from benchmarks.peer_process import CannotRun
from benchmarks.workspace import Workspace, build_once
from llmserve.bench.accuracy import compare, engine_logits, read_windows, reference_logits
from llmserve.models.arrays import Floats
from llmserve.weights.cache import ensure_converted
from llmserve_planner.errors import LlmserveError
from llmserve_planner.formats import KvFormat, WeightFormat
from llmserve_planner.request import PlanRequest

WINDOW_TOKENS = 512
GGUF_FORMATS = ("F16", "Q8_0", *llama_cpp.FOUR_BIT)
W8A8 = "W8A8"
OUR_FORMATS = ("bf16", "int8", "int4")
DEFAULT_TEXT = command_line.PROJECT.parent / "shared" / "text" / "wikitext-2-test-head.txt"


def choose_windows(model: Model, text_file: Path, skip: int, count: int) -> list[list[int]]:
    if not text_file.is_file():
        raise LlmserveError(f"There is no file {text_file}. Give a text with --text.")
    windows = read_windows(model.folder, text_file, WINDOW_TOKENS)[skip : skip + count]
    if (tokens := sum(map(len, windows))) < count * WINDOW_TOKENS:
        raise LlmserveError(
            f"{text_file} has {tokens} tokens after --skip, too few for {count} windows of "
            f"{WINDOW_TOKENS}. Give a longer text, a lower --skip or fewer --windows."
        )
    return windows


def stored_reference(model: Model, windows: list[list[int]]) -> Floats:
    """[windows, tokens, vocab], computed once and then mapped from the peers' folder."""

    def compute(folder: Path) -> None:
        folder.mkdir()
        np.save(folder / "windows.npy", windows)
        shape = (len(windows), len(windows[0]), model.spec.vocab)
        stored = np.lib.format.open_memmap(folder / "logits.npy", "w+", np.float32, shape)
        for index, window_logits in enumerate(reference_logits(model.folder, windows)):
            stored[index] = window_logits
        stored.flush()

    digest = hashlib.sha256(repr(windows).encode()).hexdigest()[:8]
    folder = build_once(model.exports / f"reference-{digest}", compute)
    logits: Floats = np.load(folder / "logits.npy", mmap_mode="r")
    return logits


def _candidate(
    workspace: Workspace, model: Model, kind: str, kv_cache: Any, windows: list[list[int]]
) -> tuple[Iterator[Floats], int]:
    """A format's logits, and the bytes of its weights."""
    if kind in OUR_FORMATS:
        weights = cast(WeightFormat, kind)
        size = ensure_converted(model.folder, weights).stat().st_size
        return engine_logits(model.folder, weights, kv_cache, windows), size
    if kind == W8A8:
        from benchmarks.w8a8 import w8a8_logits

        return w8a8_logits(model.folder, windows), 2 * model.spec.parameters - model.layer_weights
    vocab, threads = model.spec.vocab, len(os.sched_getaffinity(0))
    if kind == ik_llama_cpp.OWN_FORMAT:
        programs = ik_llama_cpp.install(workspace)
        file = llama_cpp.quantised_gguf(workspace, model, kind, programs)
        # The gguf package cannot read the fork's format, so the tokenizer's bytes count too.
        return llama_logits(programs, file, windows, vocab, threads, fork=True), file.stat().st_size
    if kind == "F16":
        file = llama_cpp.f16_gguf(model)
    else:
        file = llama_cpp.quantised_gguf(workspace, model, kind)
    logits = llama_logits(llama_cpp.install(workspace), file, windows, vocab, threads, fork=False)
    return logits, sum(llama_cpp.tensor_bytes(file).values())


def main() -> None:
    parser = command_line.parser(__doc__)
    parser.add_argument("--model", nargs="+", default=list(SMOLLM), help=MODEL_HELP)
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT)
    parser.add_argument("--windows", type=command_line.positive, default=4)
    parser.add_argument("--skip", type=int, default=50, help="windows to pass over first")
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=(*GGUF_FORMATS, ik_llama_cpp.OWN_FORMAT, W8A8, *OUR_FORMATS),
        default=["Q8_0", ik_llama_cpp.OWN_FORMAT, W8A8, "int8", "Q4_K_M", "IQ4_XS", "int4"],
    )
    parser.add_argument(
        "--kv-cache", choices=get_args(KvFormat), help="llmserve's (default: as a plan chooses)"
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    _report(parser.parse_args())


def _report(options: argparse.Namespace) -> None:
    workspace = Workspace(options.peers_dir.resolve())
    scores: list[dict[str, Any]] = []
    print("| model | engine | weights | bits per weight | mean KL | worst | same top token |")
    print("|---|---|---|---|---|---|---|")
    for name in options.model:
        model = load_model(name, workspace)
        windows = choose_windows(model, options.text, max(0, options.skip), options.windows)
        reference = stored_reference(model, windows)
        for kind in options.formats:
            if kind in GGUF_FORMATS:
                engine, kv_cache = "llama.cpp, f16 KV", "f16"
            elif kind == ik_llama_cpp.OWN_FORMAT:
                engine, kv_cache = "ik_llama.cpp, f16 KV", "f16"
            elif kind == W8A8:
                engine, kv_cache = "vLLM's format, in transformers", "float32"
            else:
                kv_cache = PlanRequest(name, weights=kind, kv_cache=options.kv_cache).kv_format
                engine = f"llmserve, {kv_cache} KV"
            label = {"model": model.name, "engine": engine, "weights": kind}
            try:
                logits, size = _candidate(workspace, model, kind, kv_cache, windows)
                score = compare(reference, logits)
            except CannotRun as error:
                scores.append(label | {"failure": str(error)})
                cells = f"not run: {error} | | |"
            else:
                bits = 8 * size / model.spec.parameters
                scores.append(label | asdict(score) | {"bits_per_weight": bits})
                cells = (
                    f"{bits:.2f} | {score.mean_kl:.3g} | {score.max_kl:.3g} at token "
                    f"{score.worst_token} | {score.same_top_token:.1%}"
                )
            print(f"| {name} | {engine} | {kind} | {cells} |", flush=True)
            if options.json:
                tokens = options.windows * WINDOW_TOKENS
                stored = {"format": 1, "text": options.text.name, "tokens": tokens}
                options.json.write_text(json.dumps(stored | {"scores": scores}, indent=1))


if __name__ == "__main__":
    command_line.run(main)
