"""Sets up the peers, runs them in alternation with llmserve over HTTP, and prints the ratios."""

import argparse
import os
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks import command_line
from benchmarks.command_line import positive
from benchmarks.comparison import Comparison, Limits
from benchmarks.engines.engine import Engine, Setting, cpu_info
from benchmarks.engines.ik_llama_cpp import IkLlamaCpp
from benchmarks.engines.llama_cpp import LlamaCpp, LlamaCppWithoutFlashAttention
from benchmarks.engines.openvino import OpenVino
from benchmarks.engines.ours import Llmserve
from benchmarks.engines.vllm import Vllm
from benchmarks.models import MODEL_HELP, load_model
from benchmarks.repeats import Repeats
from benchmarks.report import render
from benchmarks.results import Results
from benchmarks.rows import ROWS, parse_row
from benchmarks.servers import ServerPool, physical_cores
from benchmarks.workspace import Workspace
from llmserve import _kernels


def catalogue(
    plan_flags: str = "", vllm_eager: bool = False
) -> dict[str, Callable[[str, Setting], Engine]]:
    flags = shlex.split(plan_flags)
    vllm = partial(Vllm, eager=vllm_eager)
    return {
        "llmserve-int8": partial(Llmserve, weights="int8", plan_flags=flags),
        "llama.cpp-q8_0": partial(LlamaCpp, kind="Q8_0"),
        "llama.cpp-q8_0-no-flash": partial(LlamaCppWithoutFlashAttention, kind="Q8_0"),
        "ik_llama.cpp-q8_0": partial(IkLlamaCpp, kind="Q8_0", flags=["-rtr", "-thp"]),
        "ik_llama.cpp-q8_k_r8": partial(IkLlamaCpp, kind="Q8_K_R8", flags=["--no-mmap", "-thp"]),
        "ik_llama.cpp-q8_k_r8-no-flash": partial(IkLlamaCpp, kind="Q8_K_R8", flags=["-no-fa"]),
        "openvino-int8": partial(OpenVino, weights="int8"),
        "vllm": partial(vllm, with_zentorch=False, w8a8=False),
        "vllm-w8a8": partial(vllm, with_zentorch=False, w8a8=True),
        "vllm-zentorch": partial(vllm, with_zentorch=True, w8a8=False),
        "vllm-zentorch-w8a8": partial(vllm, with_zentorch=True, w8a8=True),
        "llmserve-int4": partial(Llmserve, weights="int4", plan_flags=flags),
        "llama.cpp-q4_k_m": partial(LlamaCpp, kind="Q4_K_M"),
        "llama.cpp-iq4_xs": partial(LlamaCpp, kind="IQ4_XS"),
        "llama.cpp-q4_0": partial(LlamaCpp, kind="Q4_0"),
        "ik_llama.cpp-iq4_xs": partial(IkLlamaCpp, kind="IQ4_XS", flags=["-rtr"]),
        "openvino-int4": partial(OpenVino, weights="int4"),
    }


def parse_options() -> argparse.Namespace:
    parser = command_line.parser(__doc__)
    add, names = parser.add_argument, list(catalogue())
    add("--model", default="1.7B", help=MODEL_HELP)
    add("--layers", type=positive, help="cut random weights to this depth")
    add("--rows", nargs="+", default=ROWS, help=f"{', '.join(ROWS)}, or CLIENTSxPROMPT/OUTPUT")
    add("--engines", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--four-bit-everywhere", action="store_true", help="not only in prefill and decode")
    add("--plan-flags", default="", help="more flags for llmserve plan, as --plan-flags='...'")
    add("--vllm-eager", action="store_true", help="save the minutes that vLLM compiles for")
    add("--min-repeats", type=positive, default=Repeats.least)
    add("--max-repeats", type=positive, default=Repeats.most)
    add("--tolerance", type=float, default=Repeats.tolerance, help="standard error to settle for")
    add("--drop-below", type=float, default=Repeats.drop_below, help="share of the best peer")
    add("--minutes", type=float, default=60, help="start no repeat that would end after this")
    add("--timeout", type=positive, default=900, help="seconds for one start or one request")
    add("--prepare-only", action="store_true", help="install and convert, but measure nothing")
    add("--json", type=Path, help="where the results go (default: under the peers' folder)")
    return parser.parse_args()


def measure_limits(cpus: list[int]) -> Limits:
    allowed = os.sched_getaffinity(0)
    try:
        return _kernels.read_bandwidth(cpus), _kernels.int8_peak(cpus)
    finally:
        os.sched_setaffinity(0, allowed)  # Servers inherit it, and measuring pins this thread.


def main() -> None:
    options = parse_options()
    rows = [parse_row(text) for text in dict.fromkeys(options.rows)]
    workspace = Workspace(options.peers_dir.resolve())
    model = load_model(options.model, workspace, options.layers)
    cpu_flags = frozenset((cpu_info("flags") or cpu_info("Features")).split())
    setting = Setting(workspace, model, rows, physical_cores(), cpu_flags)
    makers = catalogue(options.plan_flags, options.vllm_eager)
    engines = {name: makers[name](name, setting) for name in options.engines}

    vectors = sorted(cpu_flags & {"avx2", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp"})
    results = Results(
        format=1,
        model=model.name,
        machine=f"{len(setting.cpus)} cores of {cpu_info('model name')} ({', '.join(vectors)})",
        command=shlex.join(["python", "-m", "benchmarks.compare", *sys.argv[1:]]),
        layer_weights=model.layer_weights,
        embedding_weights=model.spec.head.parameters,
        rows=rows,
    )
    results_file = options.json or model.exports / time.strftime("results-%Y%m%d-%H%M%S.json")
    results_file.parent.mkdir(parents=True, exist_ok=True)
    repeats = Repeats(
        options.min_repeats, options.max_repeats, options.tolerance, options.drop_below
    )
    memory_bytes = 0.9 * psutil.virtual_memory().available
    with closing(ServerPool(workspace, memory_bytes, options.timeout)) as pool:
        limits = partial(measure_limits, setting.cpus)
        comparison = Comparison(
            setting, engines, pool, results, results_file, limits, options.four_bit_everywhere
        )
        comparison.prepare()
        if options.prepare_only:
            return
        try:
            comparison.run(repeats, 60 * options.minutes)
        finally:
            print(render(results), flush=True)
            print(f"Samples are in {results_file}", file=sys.stderr)
    if not results.samples:
        sys.exit("Nothing could be measured.")


if __name__ == "__main__":
    command_line.run(main)
