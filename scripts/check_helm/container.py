"""Plays the kubelet for one pod: runs its arguments with this machine's llmserve, and probes it."""

import base64
import json
import os
import re
import signal
import ssl
import subprocess
from pathlib import Path
from typing import Any

import httpx

from scripts.check_helm.control_plane import ControlPlane
from scripts.checking import PATIENCE_S, CheckFailed, require, wait_for

_TOKENS = 200


def run_container(plane: ControlPlane, pod: Any, folder: Path, llmserve: Path, key: str) -> None:
    """The pod must have TLS and API keys."""
    container = pod["spec"]["containers"][0]
    root, log = folder / "root", folder / "up.log"
    _mount_volumes(plane, pod, root)
    words = [word.replace("/etc/llmserve/", f"{root}/etc/llmserve/") for word in container["args"]]
    with log.open("w") as output:
        command = [llmserve, *words, "--host=127.0.0.1", "--port=0"]
        server = subprocess.Popen(command, cwd=root, stdout=output, stderr=output)

    def url() -> re.Match[str] | None:
        if server.poll() is not None:
            raise CheckFailed(f"`llmserve up` refused the pod's arguments: {log.read_text()}")
        return re.search(r"Ready at (\S+)/v1", log.read_text())

    try:
        with httpx.Client(
            base_url=wait_for("the server", url)[1],
            verify=ssl.create_default_context(cafile=folder / "tls.crt"),
            timeout=PATIENCE_S,
            trust_env=False,
        ) as client:
            _check_probes(client, container, key)
            _check_drain(client, server, key)
    finally:
        server.kill()
        server.wait()


def _mount_volumes(plane: ControlPlane, pod: Any, root: Path) -> None:
    namespace = pod["metadata"]["namespace"]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    for mount in pod["spec"]["containers"][0]["volumeMounts"]:
        place, volume = root / mount["mountPath"].lstrip("/"), volumes[mount["name"]]
        place.mkdir(parents=True)
        files = {}
        if source := volume.get("configMap"):
            files = plane.get(namespace, "configmap", source["name"])["binaryData"]
        elif source := volume.get("secret"):
            files = plane.get(namespace, "secret", source["secretName"])["data"]
            if "items" in source:
                files = {item["path"]: files[item["key"]] for item in source["items"]}
        for name, content in files.items():
            (place / name).write_bytes(base64.b64decode(content))


def _check_probes(client: httpx.Client, container: Any, key: str) -> None:
    def passes(kind: str) -> bool:
        probe = container[f"{kind}Probe"]["httpGet"]
        url = client.base_url.copy_with(scheme=probe["scheme"].lower(), path=probe["path"])
        return client.get(url).status_code == 200

    require(
        all(map(passes, ("startup", "readiness", "liveness"))),
        "`llmserve up` runs with the pod's arguments and files, and its three probes pass",
    )
    require(client.get("/v1/models").status_code == 401, "it wants the Secret's key")
    for instance in client.get("/status", headers=_bearer(key)).json()["instances"]:
        os.kill(instance["pid"], signal.SIGKILL)
    wait_for("readiness to fail", lambda: not passes("readiness"), interval_s=0.01)
    liveness: list[bool] = []

    def ready_again() -> bool:
        liveness.append(passes("liveness"))
        return passes("readiness")

    wait_for("the instances to restart", ready_again)
    require(all(liveness), "while its instances restart, readiness fails and liveness passes")


def _check_drain(client: httpx.Client, server: subprocess.Popen[bytes], key: str) -> None:
    body = {"prompt": "Once", "max_tokens": _TOKENS, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with client.stream("POST", "/v1/completions", json=body, headers=_bearer(key)) as response:
        lines = response.iter_lines()
        next(lines)
        server.terminate()
        *_, last, done = (line.removeprefix("data: ") for line in lines if line)
    usage = json.loads(last).get("usage") or {}
    require(
        (done, usage.get("completion_tokens"), server.wait(PATIENCE_S)) == ("[DONE]", _TOKENS, 0),
        "after SIGTERM it finishes a stream, then exits with status 0",
    )


def _bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}
