"""Installs the Helm chart on a real kube-apiserver, then runs its pod's command on this machine.

Run `python -m scripts.check_helm` in a clone. It needs llmserve and httpx, and on PATH openssl,
etcd, kube-apiserver, kubectl and helm (conda-forge: etcd, kubernetes-server, kubernetes-client,
kubernetes-helm). It touches no cluster of yours. Exits with status 1 if a check fails.
"""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from scripts.check_helm import releases
from scripts.check_helm.control_plane import PROGRAMS, ControlPlane
from scripts.checking import CheckFailed, require

_LLMSERVE = Path(sys.executable).with_name("llmserve")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.check_helm", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        sys.exit(f"Not on PATH: {', '.join(missing)}. --help says where to get them.")
    if not (_LLMSERVE.exists() and find_spec("httpx")):
        sys.exit("This needs llmserve and httpx in this Python: pip install . httpx")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            _check(ControlPlane(folder, cleanup), folder, model)
    except CheckFailed as failure:
        sys.exit(f"FAIL  {failure}")


def _check(plane: ControlPlane, folder: Path, model: str) -> None:
    from scripts.check_helm.container import run_container

    version = json.loads(plane.run("kubectl", "get", "--raw", "/version"))["gitVersion"]
    print(f"kube-apiserver {version}, helm {plane.run('helm', 'version', '--short')}", end="")
    plane.run(
        "helm", "lint", "--strict", releases.CHART, "--kube-version", version, *releases.IMAGE
    )
    releases.prepare(plane)
    releases.install(plane, "llmserve", {})
    releases.install(plane, "llmserve", releases.EVERYTHING)  # an upgrade
    monitor = plane.get("restricted", "servicemonitor", "llmserve")["spec"]
    service = plane.get("restricted", "service", "llmserve")
    require(
        monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        and monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"],
        "  its ServiceMonitor selects the Service's port",
    )
    numa = {"bindMemory": True, "cache": {"sizeLimit": "50Gi"}}
    pod = releases.install(plane, "llmserve-numa", numa, namespace="privileged")
    releases.check_refusals(plane, pod)

    plan = _write_plan(model, folder)
    pod = releases.install(plane, "llmserve-plan", releases.SECRETS, "--set-file", f"plan={plan}")
    run_container(plane, pod, folder, _LLMSERVE, releases.KEY)


def _write_plan(model: str, folder: Path) -> Path:
    plan = folder / "llmserve.yaml"
    place = str(Path(model).absolute()) if Path(model).exists() else model
    flags = ["--model", place, "--no-calibrate", "--max-context", "1024", "--batch", "2"]
    flags += ["--instances", "1", "--cores-per-instance", "1"]
    done = subprocess.run([_LLMSERVE, "plan", *flags, "-o", plan], capture_output=True, text=True)
    if done.returncode:
        raise CheckFailed(done.stderr)
    return plan


if __name__ == "__main__":
    main()
