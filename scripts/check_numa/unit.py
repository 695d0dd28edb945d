"""The case that runs deploy/llmserve.service, installed as docs/deploy.md says, under systemd."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import yaml

from . import kernel, placement
from .placement import Finding
from .server import Client, completion, wait_until
from .setting import Folder

_KEY = "key-for-the-check"
_STREAMED_TOKENS = 32


def unit(folder: Folder) -> Iterator[Finding]:
    """The systemd unit's sandbox leaves placement intact, and stopping it drains."""
    _install(folder)
    client = Client(_KEY)
    _systemctl("start", "llmserve")
    try:
        wait_until(lambda: _property("SubState") != "running" or client.is_ready(), "the server")
        yield from _check_running(folder, client)
        yield from _check_stopping(client)
    finally:
        with (folder.logs / "unit.log").open("wb") as log:
            subprocess.run(["journalctl", "--no-pager"], stdout=log, check=False)


def _install(folder: Folder) -> None:
    shutil.copytree(folder.cache, "/var/cache/private/llmserve")  # conversion is slow here
    Path("/var/cache/private").chmod(0o700)
    settings = Path("/etc/llmserve")
    settings.mkdir()
    (settings / "api-key").touch(0o600)
    (settings / "api-key").write_text(_KEY + "\n")
    (settings / "environment").write_text(
        f"FLAGS=--model {folder.model} --no-calibrate --no-admission --drain 600s "
        "--instances 2 --cores-per-instance 2 --batch 2 --max-context 512 --kv-tokens 8192 "
        "-o /var/cache/llmserve/plan.yaml\n"
    )
    # The unit hides /tmp and the homes, where this folder and this Python may lie.
    drop_in = Path("/etc/systemd/system/llmserve.service.d/check.conf")
    drop_in.parent.mkdir()
    binds = f"{folder.root} {Path('/etc/python-prefix').read_text()}"
    drop_in.write_text(f"[Service]\nBindReadOnlyPaths={binds}\nTimeoutStopSec=900\n")
    _systemctl("daemon-reload")


def _check_running(folder: Folder, client: Client) -> Iterator[Finding]:
    launcher = Path("/proc", _property("MainPID"))
    fields = {name: kernel.status_field(launcher, name) for name in ("Uid", "CapBnd", "Seccomp")}
    uid, capabilities, seccomp = (value.split()[0] for value in fields.values())
    holds = uid != "0" and not int(capabilities, 16) and seccomp == "2"
    yield Finding("sandbox", holds, f"uid {uid}, capabilities {capabilities}, seccomp {seccomp}")
    with Client().send("/v1/models") as response:
        holds = response.status == HTTPStatus.UNAUTHORIZED
        yield Finding("key", holds, f"without it, the answer is {response.status}")
    client.complete(4)
    plan = yaml.safe_load(Path("/var/cache/llmserve/plan.yaml").read_text())
    for part in plan["instances"]:
        for name in ("cpus", "memory_nodes"):
            part[name] = sorted(kernel.ids(str(part[name]).strip("[]")))
    # The journal is shared memory too, so Shmem says nothing here.
    yield from placement.check_instances(plan, placement.instance_pids(client), folder)


def _check_stopping(client: Client) -> Iterator[Finding]:
    options = {"stream": True, "stream_options": {"include_usage": True}}
    body = completion(0) | options | {"max_tokens": _STREAMED_TOKENS}
    with client.send("/v1/completions", body) as response:
        _systemctl("stop", "--no-block", "llmserve")
        state = _property("SubState")
        events = [line[6:].strip() for line in response if line.startswith(b"data: ")]
    tokens = json.loads(events[-2]).get("usage", {}).get("completion_tokens")
    holds = state == "stop-sigterm" and events[-1] == b"[DONE]" and tokens == _STREAMED_TOKENS
    yield Finding("drain", holds, f"a stream that met {state} got {tokens} of {_STREAMED_TOKENS}")
    wait_until(lambda: _property("ActiveState") != "deactivating", "the stop")
    result, status = _property("Result"), _property("ExecMainStatus")
    yield Finding("stop", (result, status) == ("success", "0"), f"{result}, with status {status}")


def _systemctl(*arguments: str) -> str:
    return subprocess.check_output(["systemctl", *arguments], text=True).strip()


def _property(name: str) -> str:
    return _systemctl("show", "--value", f"--property={name}", "llmserve")
