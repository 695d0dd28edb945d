"""How each back end is started: its class, its interpreter and its environment."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import llmserve
import llmserve_planner
from llmserve_planner.errors import LlmserveError
from llmserve_planner.plan import Plan


@dataclass(frozen=True)
class BackendKind:
    class_path: str
    weight_formats: tuple[str, ...]
    maps_weights: bool = False  # it takes our converted file
    uses_openmp: bool = False  # otherwise it starts and pins its own threads
    packages: tuple[str, ...] = ()  # beyond the default install


KINDS = {
    "native": BackendKind(
        "llmserve.instance.backends.native:NativeBackend",
        ("int8", "int4", "bf16"),
        maps_weights=True,
    ),
    "torch": BackendKind(
        "llmserve.instance.backends.torch_backend:TorchBackend",
        ("bf16",),
        uses_openmp=True,
        packages=("torch", "transformers"),
    ),
}

# Finds without importing, which takes seconds. An import that fails is the instance's to report.
_PRINT_MISSING = (
    "import importlib.util, sys; "
    "print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))"
)
# The plan decides where threads run, whatever the shell has set.
_THREAD_SETTINGS = ("OMP_", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET")


def check_backend(plan: Plan) -> None:
    """Refuse a back end that cannot work, before anything is downloaded or started."""
    kind, python = KINDS[plan.backend], _interpreter(plan)
    if plan.weights not in kind.weight_formats:
        raise LlmserveError(
            f"The {plan.backend} back end cannot run {plan.weights} weights. Plan again with "
            f"--weights {' or '.join(kind.weight_formats)}, or with --backend native."
        )
    if not kind.packages and plan.backend_python is None:
        return
    remedy = "Give --backend-python the path of a Python, 3.10 or later."
    try:
        probe = subprocess.run(
            [python, "-c", _PRINT_MISSING, *kind.packages],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
            check=True,
        )
    except OSError as error:
        raise LlmserveError(f"Cannot run {python}: {error.strerror}. {remedy}") from error
    except subprocess.SubprocessError as error:
        raise LlmserveError(f"{python} does not work as a Python. {remedy}") from error
    if missing := [name for name in kind.packages if name in probe.stdout.split()]:
        raise LlmserveError(
            f"The {plan.backend} back end needs {' and '.join(missing)}, which {python} lacks. "
            f"Run `{python} -m pip install {' '.join(missing)}`, or give --backend-python an "
            "interpreter that has what it needs."
        )


def instance_command(plan: Plan) -> list[str]:
    packages = [Path(package.__path__[0]) for package in (llmserve, llmserve_planner)]
    lent = [] if plan.backend_python is None else packages
    return [_interpreter(plan), str(packages[0] / "instance" / "__main__.py"), *map(str, lent)]


def instance_environment(plan: Plan, cpus: list[int]) -> dict[str, str]:
    """Libraries size their thread pools by the machine, unless they are told otherwise."""
    env = {key: value for key, value in os.environ.items() if not key.startswith(_THREAD_SETTINGS)}
    env |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    if KINDS[plan.backend].uses_openmp:
        env["OMP_NUM_THREADS"] = env["MKL_NUM_THREADS"] = str(len(cpus))
        env["OMP_PLACES"] = ",".join(f"{{{cpu}}}" for cpu in cpus)
        env["OMP_PROC_BIND"] = "close"
    env["HF_HUB_OFFLINE"] = "1"  # the model is here already; nothing else may be fetched
    return env


def _interpreter(plan: Plan) -> str:
    return str(Path(plan.backend_python or sys.executable).expanduser())
