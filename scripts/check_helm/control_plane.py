"""etcd and kube-apiserver on loopback. With no kubelet or controllers, nothing in it runs."""

import json
import os
import secrets
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from scripts.checking import CheckFailed, wait_for

PROGRAMS = ("etcd", "kube-apiserver", "kubectl", "helm", "openssl")


class ControlPlane:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._servers: dict[str, subprocess.Popen[bytes]] = {}
        # Nothing of the user's own configuration, which may point at a real cluster.
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": "kubeconfig"}
        store, peers, api = _free_ports(3)
        self.run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"),
            *("-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", "tls.key", "-out", "tls.crt"),
        )
        self._write_credentials(f"https://127.0.0.1:{api}")
        self._start(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls=http://127.0.0.1:{store}",
            f"--advertise-client-urls=http://127.0.0.1:{store}",
            f"--listen-peer-urls=http://127.0.0.1:{peers}",
            f"--initial-advertise-peer-urls=http://127.0.0.1:{peers}",
            f"--initial-cluster=default=http://127.0.0.1:{peers}",
        )
        self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={api}",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=https://127.0.0.1",
            "--service-account-key-file=tls.key",
            "--service-account-signing-key-file=tls.key",
        )
        wait_for("kube-apiserver", self._ready, interval_s=1.0)

    def attempt(self, *command: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, input=stdin, cwd=self._folder, env=self._env, capture_output=True, text=True
        )

    def run(self, *command: str, stdin: str = "") -> str:
        """A warning fails too: that is how the server speaks of unknown and deprecated fields."""
        done = self.attempt(*command, stdin=stdin)
        if done.returncode or "warning" in done.stderr.lower():
            raise CheckFailed(f"{' '.join(command)}: {done.stderr.strip()}")
        return done.stdout

    def get(self, namespace: str, kind: str, name: str) -> Any:
        return json.loads(self.run("kubectl", "-n", namespace, "get", kind, name, "-o", "json"))

    def create(self, manifest: object) -> Any:
        command = ("kubectl", "create", "-f", "-", "-o", "json")
        return json.loads(self.run(*command, stdin=json.dumps(manifest)))

    def _write_credentials(self, url: str) -> None:
        token = secrets.token_hex()
        (self._folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        for setting in (
            ("set-cluster", "check", f"--server={url}", "--certificate-authority=tls.crt"),
            ("set-credentials", "admin", f"--token={token}"),
            ("set-context", "check", "--cluster=check", "--user=admin"),
            ("use-context", "check"),
        ):
            self.run("kubectl", "config", *setting)

    def _start(self, program: str, *flags: str) -> None:
        with (self._folder / f"{program}.log").open("w") as log:
            server = subprocess.Popen(
                [program, *flags], cwd=self._folder, env=self._env, stdout=log, stderr=log
            )
        self._cleanup.enter_context(server)
        self._cleanup.callback(server.kill)
        self._servers[program] = server

    def _ready(self) -> bool:
        for program, server in self._servers.items():
            if server.poll() is not None:
                log = (self._folder / f"{program}.log").read_text()
                raise CheckFailed(f"{program} stopped: {log[-1000:]}")
        return self.attempt("kubectl", "get", "--raw", "/readyz").returncode == 0


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
