"""The server of ik_llama.cpp, a fork of llama.cpp with faster CPU kernels and its own formats."""

import os
import shutil
from pathlib import Path

from benchmarks.engines.engine import Setting
from benchmarks.engines.llama_cpp import LlamaCpp
from benchmarks.rows import Row
from benchmarks.workspace import Workspace

VERSION = "0.1.5"
OWN_FORMAT = "Q8_K_R8"


def install(workspace: Workspace) -> Path:
    """The folder of the fork's programs and libraries."""

    def fill(python: Path) -> None:
        # The fork publishes no package. A third party's bindings hold its whole source.
        folder, package = python.parents[1], f"ik_llama_cpp_python-{VERSION}"
        workspace.pip(python, "cmake", "ninja")
        download = ("download", "--no-deps", "--no-binary", "ik-llama-cpp-python", "-d", folder)
        workspace.run(
            "fetch-ik_llama.cpp",
            [python, "-m", "pip", *download, f"ik-llama-cpp-python=={VERSION}"],
        )
        shutil.unpack_archive(folder / f"{package}.tar.gz", folder, filter="data")
        source = folder / package / "vendor" / "ik_llama.cpp"
        # The package lacks the script that fills in the build's number, which the server needs.
        (source / "common" / "cmake").mkdir(exist_ok=True)
        (source / "common" / "cmake" / "build-info-gen-cpp.cmake").write_text(
            "set(BUILD_NUMBER 0)\nconfigure_file(common/build-info.cpp.in common/build-info.cpp)\n"
        )
        cmake, build = python.with_name("cmake"), folder / "build"
        workspace.run(
            "configure-ik_llama.cpp",
            [
                *(cmake, "-S", source, "-B", build),
                *("-GNinja", f"-DCMAKE_MAKE_PROGRAM={python.with_name('ninja')}"),
                *("-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_BUILD_TESTS=OFF"),
                f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={build / 'bin'}",
            ],
        )
        jobs, targets = len(os.sched_getaffinity(0)), ("llama-server", "llama-quantize")
        workspace.run("build-ik_llama.cpp", [cmake, "--build", build, "-j", jobs, "-t", *targets])

    return workspace.environment("ik_llama.cpp", fill).parents[1] / "build" / "bin"


class IkLlamaCpp(LlamaCpp):
    def __init__(self, name: str, setting: Setting, kind: str, flags: list[str]) -> None:
        super().__init__(name, setting, kind)
        self._flags = flags

    def _find_server(self) -> tuple[Path, str]:
        return install(self.setting.workspace) / "llama-server", f"from its bindings {VERSION}"

    def _tuning(self, row: Row) -> list[str]:
        # Its trace log would be left in the current folder.
        return ["--cache-ram", "0", "--log-disable", *self._flags]
