"""The real hub client, in its own process, against a small hub on the loopback interface."""

import errno
import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import ModelInfo

from llmserve import hub
from llmserve_planner.errors import LlmserveError
from tests.planner.sysroots import write_files

COMMIT = "a" * 40
INDEX = "model.safetensors.index.json"
BASE = {"config.json": "{}", "tokenizer.json": "{}"}
SHARDED = BASE | {
    INDEX: json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}),
    "1.safetensors": "one",
}
WANTED = SHARDED | {"2.safetensors": "two", "chat_template.jinja": "template"}
UNWANTED = ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "modeling.py"]
REPOSITORIES = {
    "org/whole": WANTED | {name: name for name in UNWANTED},
    "org/holed": SHARDED,
    "org/pickled": BASE | {"pytorch_model.bin": "pickle"},
    "org/gguf": {"model.gguf": "gguf"},
}
CLIENT = """
import json, sys
from llmserve import hub
from llmserve.cli.models import resolve_model
from llmserve_planner.errors import LlmserveError

def attempt(call):
    name, model = call.split()
    try:
        return str({"config": resolve_model, "model": hub.fetch_model}[name](model))
    except LlmserveError as error:
        return f"refused: {error}"

print(json.dumps([attempt(call) for call in sys.argv[1:]]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        name, action = "/".join(parts[:2]), parts[2:3]
        files = REPOSITORIES.get(name)
        if files is None:
            self.reply(401, error="GatedRepo" if name.startswith("meta-llama") else "RepoNotFound")
        elif action == ["tree"]:
            entries = [
                {"type": "file", "path": path, "size": len(text), "oid": digest(text)}
                for path, text in files.items()
            ]
            self.reply(200, json.dumps(entries))
        elif action != ["resolve"]:
            siblings = [{"rfilename": path} for path in files]
            self.reply(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}))
        elif (path := "/".join(parts[4:])) in files:
            self.reply(200, files[path])
        else:
            self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body="", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{digest(body)}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as running:
        running.paths = []
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


@pytest.fixture
def client(server, tmp_path):
    def run(*calls, port=server.server_port, **variables):
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path)}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HOME": str(tmp_path)}
        variables["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        command = [sys.executable, "-c", CLIENT, *calls]
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_only_what_is_needed_is_downloaded_and_only_once(client, server):
    client("config org/whole")
    assert not any("safetensors" in path for path in server.paths)
    (folder,) = client("model org/whole")
    assert {path.name: path.read_text() for path in Path(folder).iterdir()} == WANTED

    server.paths.clear()
    assert client("config org/whole", "model org/whole")[1] == folder
    assert server.paths == []


def test_each_failure_has_its_remedy(client, server):
    expected = {
        "config meta-llama/Llama-3.1-8B-Instruct": "Accept its licence",
        "config meta-llama/Llama-3.2-1B": "--model Llama-3.2-1B` needs no download",
        "config org/misspelt": "Check the spelling",
        "model org/misspelt": "Check the spelling",
        "config a/b/c": "neither a folder nor a hub id",
        "config org/gguf": "GGUF",
        "model org/holed": "lacks 2.safetensors",
        "model org/pickled": "never pickles",
    }
    for message, remedy in zip(client(*expected), expected.values(), strict=True):
        assert message.startswith("refused: ")
        assert remedy in message
    assert not any(path.endswith((".bin", ".safetensors")) for path in server.paths)


def test_without_a_network_a_half_cached_model_says_so(client):
    client("config org/whole")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        config, model = client("config org/whole", "model org/whole", port=deaf.getsockname()[1])
    assert not config.startswith("refused")
    assert "the network" in model
    for message in client("model org/whole", "config org/holed", HF_HUB_OFFLINE="1"):
        assert "HF_HUB_OFFLINE is set" in message


def test_a_full_disk(monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    listing = ModelInfo(id="org/whole", siblings=[{"rfilename": name} for name in WANTED])
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: listing)
    monkeypatch.setattr("huggingface_hub.snapshot_download", fill_the_disk)
    with pytest.raises(LlmserveError, match=r"disk filled up.*HF_HOME"):
        hub.fetch_model("org/whole")


def test_a_folder_must_be_whole(tmp_path):
    write_files(tmp_path, SHARDED | {"consolidated.safetensors": "stray"})
    with pytest.raises(LlmserveError, match=r"lacks 2\.safetensors"):
        hub.fetch_model(str(tmp_path))
    write_files(tmp_path, WANTED)
    assert hub.fetch_model(str(tmp_path)) == tmp_path


@pytest.mark.parametrize(("text", "message"), [('{"a": ', "not JSON"), ("[]", "JSON object")])
def test_a_damaged_config(tmp_path, text, message):
    with pytest.raises(LlmserveError, match=message):
        hub.fetch_config(str(write_files(tmp_path, {"config.json": text})))
