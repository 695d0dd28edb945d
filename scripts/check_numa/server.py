"""Runs llmserve's commands in the guest, each in a control group, and talks to the server."""

import contextlib
import http.client
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import kernel
from .setting import ENVIRONMENT, Folder

Json = dict[str, Any]

PATIENCE_S = 1200  # emulation is slow, and slower on a busy host
PROMPT_TOKENS, OUTPUT_TOKENS = 24, 4
_PORT = 8000


def wait_until(condition: Callable[[], object], what: str, patience_s: float = PATIENCE_S) -> None:
    until_s = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() > until_s:
            raise TimeoutError(f"waited {patience_s} s for {what}")
        time.sleep(2)


@dataclass(frozen=True)
class Client:
    key: str | None = None

    def send(self, path: str, body: Json | None = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", _PORT, timeout=PATIENCE_S)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, text, headers)
        return connection.getresponse()

    def text(self, path: str, body: Json | None = None) -> str:
        with self.send(path, body) as response:
            if response.status != http.HTTPStatus.OK:
                raise RuntimeError(f"{path} answered {response.status}: {response.read()!r}")
            return response.read().decode()

    def status(self) -> Json:
        return dict(json.loads(self.text("/status")))

    def ready_pids(self) -> list[int | None]:
        """Which process is which instance. Where it lies is never taken on the server's word."""
        try:
            instances = self.status()["instances"]
        except ConnectionError:
            return []
        return [one["pid"] if one["state"] == "ready" else None for one in instances]

    def is_ready(self) -> bool:
        pids = self.ready_pids()
        return bool(pids) and all(pids)

    def complete(self, count: int) -> list[str]:
        """The greedy replies to so many different prompts, all sent at once."""

        def ask(number: int) -> str:
            reply = json.loads(self.text("/v1/completions", completion(number)))
            if reply["usage"]["completion_tokens"] != OUTPUT_TOKENS:
                raise RuntimeError(f"a reply is cut short: {reply}")
            return str(reply["choices"][0]["text"])

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(ask, range(count)))


def completion(number: int) -> Json:
    prompt = [300 + number * PROMPT_TOKENS + offset for offset in range(PROMPT_TOKENS)]
    return {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}


class Group:
    """A control group, with the given settings, in which one case runs its commands."""

    def __init__(self, folder: Folder, name: str, settings: Mapping[str, str] = {}) -> None:
        self.folder, self.path = folder, kernel.CGROUPS / name
        self.log = folder.logs / f"{name}.log"
        (kernel.CGROUPS / "cgroup.subtree_control").write_text("+cpu +cpuset +memory")
        self.path.mkdir()
        for file, value in settings.items():
            (self.path / file).write_text(value)

    def start(self, *arguments: str | Path, capture: bool = False) -> subprocess.Popen[bytes]:
        join = f'echo $$ > {self.path}/cgroup.procs && exec "$@"'
        command = ["sh", "-c", join, "sh", ENVIRONMENT / "bin/llmserve", *arguments]
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command,
                stdout=subprocess.PIPE if capture else log,
                stderr=log,
                cwd=self.folder.logs,
                env=os.environ | {"LLMSERVE_CACHE": str(self.folder.cache)},
            )

    def result(self, process: subprocess.Popen[bytes]) -> Json:
        output, _ = process.communicate(timeout=PATIENCE_S)
        if process.returncode:
            raise self._failure(process)
        return dict(json.loads(output))

    def start_planning(self, *flags: str) -> subprocess.Popen[bytes]:
        output = self.log.with_suffix(".yaml")
        return self.start(
            "plan", "--model", self.folder.model, *flags, "-o", output, "--json", capture=True
        )

    def plan(self, *flags: str) -> Json:
        return self.result(self.start_planning("--no-calibrate", *flags))

    @contextlib.contextmanager
    def serving(self, plan: Json) -> Iterator[subprocess.Popen[bytes]]:
        """Yields the launcher once every instance is ready."""
        path = self.log.with_suffix(".json")
        path.write_text(json.dumps(plan))
        launcher = self.start("up", path, "--no-admission")  # no emulator keeps a TTFT target
        try:
            wait_until(lambda: launcher.poll() is not None or Client().is_ready(), "the server")
            if launcher.returncode is not None:
                raise self._failure(launcher)
            yield launcher
        finally:
            (self.path / "cgroup.kill").write_text("1")
            launcher.wait()
            wait_until(lambda: not kernel.processes(self.path), "the group to empty")

    def _failure(self, process: subprocess.Popen[bytes]) -> RuntimeError:
        said = self.log.read_text()[-2000:]
        return RuntimeError(f"llmserve ended with status {process.returncode}:\n{said}")
