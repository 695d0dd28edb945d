"""Builds the Dockerfile without Docker, and serves a model from the result.

From a clone, as root, with debootstrap and util-linux. It downloads Debian's packages, llmserve's
dependencies and the model, and needs 3 GB in /var/tmp. Exits with status 1 if a check
fails.
"""

import argparse
import ctypes
import fcntl
import http.client
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .image import CheckError, Image, build

_UNKNOWN_USER = "54321:54321"
_START_S, _STOP_S = 900, 60
_STREAMED_TOKENS = 200
_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1
_OTHER_ADDRESS = "127.0.0.2"  # it reaches a server on 0.0.0.0, and not one on 127.0.0.1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.check_dockerfile", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id")
    model = parser.parse_args().model
    if os.geteuid() or not shutil.which("debootstrap"):
        raise CheckError("Run this as root, after `apt install debootstrap`.")
    # The roots hold device files, which a /tmp that is a tmpfs often forbids.
    with tempfile.TemporaryDirectory(prefix="llmserve-image-", dir="/var/tmp") as name:
        image = build(Path(__file__).resolve().parents[2], Path(name))
        check_image(image, Path(name), model)
    print("Every check passed.")


def check_image(image: Image, folder: Path, model: str) -> None:
    sizes = [
        subprocess.check_output(["du", "-sm", image.at(path)], text=True).split()[0]
        for path in ("/", "/opt/llmserve")
    ]
    print(f"The image takes {sizes[0]} MiB, of which llmserve and its packages take {sizes[1]}.")
    _expect(not image.at("/usr/bin/gcc").exists(), "the compiler stayed in the first stage")
    volumes = {user: folder / f"volume-{user}" for user in (image.settings["USER"], _UNKNOWN_USER)}
    for user, volume in volumes.items():
        # Docker fills a new volume from the image, with its owner and mode.
        subprocess.run(["cp", "--archive", image.at(image.settings["VOLUME"]), volume], check=True)
        fetch = f"import numa, llmserve.hub; llmserve.hub.fetch_model({model!r})"
        status = subprocess.call(image.command(["python", "-c", fetch], user, volume))
        _expect(status == 0, f"{user} loads libnuma, and downloads the model into the volume")
    _leave_network()  # the image listens on every address
    for user, volume in volumes.items():
        _check_serving(image, user, volume, model)


def _leave_network() -> None:
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        raise CheckError("The kernel refuses a network namespace. Run this outside a container.")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _check_serving(image: Image, user: str, volume: Path, model: str) -> None:
    def is_healthy() -> bool:
        command = image.command(image.array("HEALTHCHECK"), user, volume)
        return subprocess.call(command, stderr=subprocess.DEVNULL) == 0

    _expect(not is_healthy(), "the health check fails before the start")
    arguments = [*image.array("ENTRYPOINT"), *image.array("CMD"), "--model", model]
    container = subprocess.Popen(image.command(arguments, user, volume))
    try:
        until_s = time.monotonic() + _START_S
        while container.poll() is None and time.monotonic() < until_s and not is_healthy():
            time.sleep(1)
        _expect(is_healthy(), f"it becomes healthy as {user}, on a read-only root")
        first = int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())
        uid = Path(f"/proc/{first}").stat().st_uid
        _expect(uid == int(user.partition(":")[0]) > 0, f"process 1 runs as {uid}")
        _check_drain(first, int(image.settings["EXPOSE"]))
        _expect(container.wait(_STOP_S) == 0, "it then exits with status 0")
    finally:
        container.kill()
        container.wait()


def _check_drain(first_pid: int, port: int) -> None:
    body = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": _STREAMED_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    connection = http.client.HTTPConnection(_OTHER_ADDRESS, port, timeout=_STOP_S)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    with connection.getresponse() as response:
        _expect(response.status == http.HTTPStatus.OK, "it takes a request from another address")
        os.kill(first_pid, signal.SIGTERM)
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", [])]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    tokens = (chunks[-1].get("usage") or {}).get("completion_tokens")
    claim = f"after SIGTERM to process 1, the stream runs to its end: {text[:40]!r}..."
    _expect(tokens == _STREAMED_TOKENS, claim)


def _expect(holds: bool, claim: str) -> None:
    if not holds:
        raise CheckError(f"FAILED {claim}")
    print(f"ok     {claim}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (CheckError, OSError, subprocess.SubprocessError) as error:
        sys.exit(str(error))
