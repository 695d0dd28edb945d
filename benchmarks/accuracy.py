"""Mean KL divergence from float32 transformers, for llama.cpp's formats and for ours."""

import argparse
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks import command_line
from benchmarks.engines import llama_cpp
from benchmarks.llama_logits import llama_logits
from benchmarks.models import MODEL_HELP, SMOLLM, Model, load_model
from benchmarks.workspace import CannotRun, Workspace, build_once
from llmserve.bench.accuracy import engine_logits
from llmserve.engine.weight_cache import ensure_converted
from llmserve_planner.errors import LlmserveError
from llmserve_planner.plan import KvFormat
from llmserve_planner.request import PlanRequest

WINDOW_TOKENS = 512
GGUF_FORMATS = ("F16", "Q8_0", "Q4_0")
OUR_FORMATS = ("bf16", "int8", "int4")
DEFAULT_TEXT = command_line.PROJECT.parent / "shared" / "text" / "wikitext-2-test-head.txt"

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Score:
    mean_kl: float
    same_top_token: float
    bits_per_weight: float


def read_windows(model: Model, text_file: Path, count: int) -> list[list[int]]:
    from charset_normalizer import from_path

    if not text_file.is_file():
        raise LlmserveError(f"There is no file {text_file}. Give a text with --text.")
    text = from_path(text_file).best()
    if text is None:
        raise LlmserveError(f"{text_file} is not text. Give a text file with --text.")
    tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
    lines = "\n".join(str(text).splitlines())
    ids = tokenizer.encode(lines, add_special_tokens=False).ids
    if len(ids) < count * WINDOW_TOKENS:
        raise LlmserveError(
            f"{text_file} has {len(ids)} tokens, too few for {count} windows of {WINDOW_TOKENS}. "
            "Give a longer text or fewer --windows."
        )
    return [ids[start * WINDOW_TOKENS : (start + 1) * WINDOW_TOKENS] for start in range(count)]


def reference_logits(model: Model, windows: list[list[int]]) -> NDArray[np.float32]:
    """[windows, tokens, vocab], computed once and then mapped from the peers' folder."""

    def compute(folder: Path) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        folder.mkdir()
        np.save(folder / "windows.npy", windows)
        network = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
        shape = (len(windows), len(windows[0]), model.shape.vocab)
        stored = np.lib.format.open_memmap(folder / "logits.npy", "w+", np.float32, shape)
        with torch.inference_mode():
            for index, window in enumerate(windows):
                stored[index] = network(torch.tensor([window]), use_cache=False).logits[0].numpy()
        stored.flush()

    digest = hashlib.sha256(repr(windows).encode()).hexdigest()[:8]
    folder = build_once(model.exports / f"reference-{digest}", compute)
    logits: NDArray[np.float32] = np.load(folder / "logits.npy", mmap_mode="r")
    return logits


def divergence(reference: Iterable[Logits], candidate: Iterable[Logits]) -> tuple[float, float]:
    """Mean KL(reference, candidate) in nats, and the share of positions with the same top token."""
    kl, same = [], []
    for expected_window, actual_window in zip(reference, candidate, strict=True):
        for expected, actual in zip(expected_window, actual_window, strict=True):
            log_p, log_q = _log_softmax(expected), _log_softmax(actual)
            kl.append((np.exp(log_p) * (log_p - log_q)).sum())
            same.append(expected.argmax() == actual.argmax())
    return float(np.mean(kl)), float(np.mean(same))


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _candidate(
    workspace: Workspace, model: Model, kind: str, kv_cache: str, windows: list[list[int]]
) -> tuple[Iterator[Logits], int]:
    """A format's logits, and the bytes of its weights."""
    if kind in OUR_FORMATS:
        size = ensure_converted(model.folder, kind).stat().st_size
        return engine_logits(model.folder, kind, kv_cache, windows), size
    if kind == "F16":
        file = llama_cpp.f16_gguf(model)
    else:
        file = llama_cpp.quantised_gguf(workspace, model, kind)
    programs, threads = llama_cpp.install(workspace), len(os.sched_getaffinity(0))
    logits = llama_logits(programs, file, windows, model.shape.vocab, threads)
    return logits, sum(llama_cpp.tensor_bytes(file).values())


def main() -> None:
    parser = command_line.parser(__doc__)
    parser.add_argument("--model", nargs="+", default=list(SMOLLM), help=MODEL_HELP)
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT)
    parser.add_argument("--windows", type=command_line.positive, default=2)
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=GGUF_FORMATS + OUR_FORMATS,
        default=["Q8_0", "int8", "Q4_0", "int4", "bf16"],
    )
    parser.add_argument(
        "--kv-cache", choices=get_args(KvFormat), help="llmserve's (default: as a plan chooses)"
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    _report(parser.parse_args())


def _report(options: argparse.Namespace) -> None:
    workspace = Workspace(options.peers_dir.resolve())
    scores: list[dict[str, Any]] = []
    print("| model | engine | weights | bits per weight | mean KL | same top token |")
    print("|---|---|---|---|---|---|")
    for name in options.model:
        model = load_model(name, workspace)
        windows = read_windows(model, options.text, options.windows)
        reference = reference_logits(model, windows)
        for kind in options.formats:
            if kind in GGUF_FORMATS:
                engine, kv_cache = "llama.cpp, f16 KV", "f16"
            else:
                kv_cache = PlanRequest(name, weights=kind, kv_cache=options.kv_cache).kv_format
                engine = f"llmserve, {kv_cache} KV"
            label = {"model": model.name, "engine": engine, "weights": kind}
            try:
                logits, size = _candidate(workspace, model, kind, kv_cache, windows)
                score = Score(*divergence(reference, logits), 8 * size / model.shape.parameters)
            except CannotRun as error:
                scores.append(label | {"failure": str(error)})
                cells = f"not run: {error} | |"
            else:
                scores.append(label | asdict(score))
                cells = (
                    f"{score.bits_per_weight:.2f} | {score.mean_kl:.3g} | "
                    f"{score.same_top_token:.1%}"
                )
            print(f"| {name} | {engine} | {kind} | {cells} |", flush=True)
            if options.json:
                tokens = options.windows * WINDOW_TOKENS
                stored = {"format": 1, "text": options.text.name, "tokens": tokens}
                options.json.write_text(json.dumps(stored | {"scores": scores}, indent=1))


if __name__ == "__main__":
    command_line.run(main)
