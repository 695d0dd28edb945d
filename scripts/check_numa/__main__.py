"""Runs llmserve in an emulated machine with two NUMA nodes, and asks its kernel where things are.

From a clone, on Debian or Ubuntu for x86-64, with llmserve's `bench` extra, and the packages
qemu-system-x86, busybox-static, cpio and libnuma1. It needs no root. Exits with status 1 if a check
fails.
"""

import argparse
import ctypes.util
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from llmserve_planner.errors import LlmserveError

from . import qemu
from .setting import CASES, Folder


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.check_numa", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument(
        "--kernel", type=Path, default=Path("/"), metavar="DIR", help="an unpacked kernel package"
    )
    parser.add_argument("--timeout", type=float, default=7200, metavar="SECONDS")
    parser.add_argument("--keep", action="store_true", help="keep the logs even if all is well")
    arguments = parser.parse_args()
    if unknown := [case for case in arguments.cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    cases = [case for case in CASES if case in (arguments.cases or CASES)]
    _check_host(cases)
    image, modules = qemu.find_kernel(arguments.kernel)
    os.umask(0o022)
    folder = Folder(Path(tempfile.mkdtemp(prefix="llmserve-numa-")).resolve())
    folder.root.chmod(0o755)
    with tempfile.TemporaryDirectory() as initramfs:
        root = Path(initramfs, "guest")
        try:
            from .stage import stage

            stage(folder, root)
        except ModuleNotFoundError as error:
            shutil.rmtree(folder.root)
            raise LlmserveError(f'{error}. Run `pip install ".[bench]"` in the clone.') from None
        print(f"Booting {image.name}. Plans, logs and numa_maps go to {folder.logs}", flush=True)
        qemu.boot(image, modules, folder, root, cases, arguments.timeout)
    failed = [case for case in cases if not folder.passed(case).exists()]
    print(f"Did not pass: {', '.join(failed)}." if failed else "Every case passed.")
    if not failed and not arguments.keep:
        shutil.rmtree(folder.root)
    return 1 if failed else 0


def _check_host(cases: list[str]) -> None:
    if platform.machine() != "x86_64" or not Path("/lib").is_symlink():
        raise LlmserveError(
            "The guest runs this host's programs, so the host must be x86-64, with /lib in /usr."
        )
    present = {
        "qemu-system-x86": shutil.which(qemu.QEMU),
        "busybox-static": shutil.which("busybox"),
        "cpio": shutil.which("cpio"),
        "libnuma1": ctypes.util.find_library("numa"),
        "systemd": "unit" not in cases or qemu.SYSTEMD.exists(),
    }
    if missing := [package for package, found in present.items() if not found]:
        raise LlmserveError(f"Run `sudo apt install {' '.join(missing)}` first.")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LlmserveError as error:
        sys.exit(str(error))
