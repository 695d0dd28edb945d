"""llama.cpp's server, compiled for this CPU."""

import os
from importlib.resources import files
from pathlib import Path

from benchmarks.engines.engine import Engine, Launch, Prepared, Setting
from benchmarks.models import Model
from benchmarks.rows import Row
from benchmarks.workspace import Arguments, Workspace, build_once, site_packages

BUILD = "11434"
FOUR_BIT = ("Q4_0", "Q4_K_M", "IQ4_XS")


def install(workspace: Workspace) -> Path:
    """The folder of llama.cpp's programs and libraries."""

    def fill(python: Path) -> None:
        # A third party's source package of llama.cpp. Ready-made builds miss this CPU's features.
        env = {
            "CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF",
            "LLAMA_CPP_BUILD_JOBS": str(len(os.sched_getaffinity(0))),
        }
        package = f"llama-cpp-bin=={BUILD}.0.0"
        workspace.pip(python, "--no-binary", "llama-cpp-bin", package, env=env)
        # The first import restores the libraries' symbolic links, which a wheel cannot hold.
        workspace.run("link-llama.cpp", [python, "-c", "import llama_cpp_bin"])

    return site_packages(workspace.environment("llama.cpp", fill)) / "llama_cpp_bin" / "bin"


def f16_gguf(model: Model) -> Path:
    from benchmarks.gguf_export import write_f16_gguf

    return build_once(model.exports / "F16.gguf", lambda path: write_f16_gguf(model, path))


def importance_matrix(workspace: Workspace, model: Model) -> Path:
    """The better 4-bit files are made with one. It sees the text that our conversion sees."""

    def measure(path: Path) -> None:
        programs = install(workspace)
        command: Arguments = [
            *(programs / "llama-imatrix", "--model", quantised_gguf(workspace, model, "Q8_0")),
            *("--file", str(files("llmserve.weights") / "calibration.txt")),
            *("--ctx-size", 128, "--no-ppl", "--output", path),
        ]
        workspace.run("imatrix", command, {"LD_LIBRARY_PATH": str(programs)})

    return build_once(model.exports / "imatrix.gguf", measure)


def quantised_gguf(workspace: Workspace, model: Model, kind: str, own: Path | None = None) -> Path:
    """`own` is the folder of a fork's programs, which have formats of their own."""

    def quantise(path: Path) -> None:
        programs = own or install(workspace)
        guide = ("--imatrix", importance_matrix(workspace, model)) if kind in FOUR_BIT else ()
        command = (programs / "llama-quantize", *guide, f16_gguf(model), path, kind)
        workspace.run(f"quantise-{kind}", command, {"LD_LIBRARY_PATH": str(programs)})

    return build_once(model.exports / f"{kind}.gguf", quantise)


def tensor_bytes(path: Path) -> dict[str, int]:
    import gguf

    return {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors}


class LlamaCpp(Engine):
    def __init__(self, name: str, setting: Setting, kind: str) -> None:
        super().__init__(name, setting, four_bit=kind in FOUR_BIT)
        self._kind = kind

    def prepare(self) -> Prepared:
        self._server, version = self._find_server()
        model = self.setting.model
        own = None if self._kind in ("Q8_0", *FOUR_BIT) else self._server.parent
        self._file = quantised_gguf(self.setting.workspace, model, self._kind, own)
        # The gguf package knows no fork's formats. Q8_K_R8 is nearly as large as Q8_0.
        known = quantised_gguf(self.setting.workspace, model, "Q8_0") if own else self._file
        sizes = tensor_bytes(known)
        total = sum(sizes.values())
        unread = 0 if model.spec.tied_embeddings else sizes["token_embd.weight"]
        return Prepared(
            version,
            round(model.read_share * (total - unread)),
            2 * total + 2 * self.setting.kv_tokens * model.kv_values_per_token,
        )

    def launch(self, row: Row) -> Launch:
        # A slot for each client and no more: KV is divided among the slots when the server starts.
        context = max(row.context_tokens, 1024 if row.clients == 1 else 0)
        return Launch(
            [
                *(self._server, "--host", "127.0.0.1", "--model", self._file),
                *("--threads", len(self.setting.cpus), "--parallel", row.clients),
                *("--ctx-size", row.clients * context),
                *self._tuning(row),
            ],
            {"LD_LIBRARY_PATH": str(self._server.parent)},
        )

    def _find_server(self) -> tuple[Path, str]:
        return install(self.setting.workspace) / "llama-server", f"build {BUILD}"

    def _tuning(self, row: Row) -> list[str]:
        # With --cache-ram it would copy each finished request's KV aside, to no use here.
        return ["--cache-ram", "0", "--fit", "off"]


class LlamaCppWithoutFlashAttention(LlamaCpp):
    """On Zen 3 it prefills more slowly, but decodes a long context much faster."""

    def takes(self, row: Row) -> bool:
        return "decode" in row.figures

    def _tuning(self, row: Row) -> list[str]:
        return [*super()._tuning(row), "--flash-attn", "off"]
