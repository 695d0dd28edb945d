"""Headless Chromium, driven through the DevTools protocol on a pair of pipes."""

import base64
import itertools
import json
import os
import select
import shutil
import signal
import subprocess

from tests.runtime.harness import wait_until

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
PATIENCE_S = 60
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]


class Browser:
    """One tab. `complaints` gathers its uncaught errors and its breaches of the page's policy."""

    def __init__(self, profile_dir):
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        pipes = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'  # where Chromium looks for them
        command = [CHROMIUM, *_FLAGS, *as_root, f"--user-data-dir={profile_dir}"]
        self._process = subprocess.Popen(
            ["sh", "-c", pipes, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._ids, self._unread, self._tab = itertools.count(1), b"", {}
        self.complaints, self.urls = [], []

    def __enter__(self):
        target = self.send("Target.createTarget", url="about:blank")
        self._tab = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        return self

    def __exit__(self, *exception):
        with self._process:
            os.killpg(self._process.pid, signal.SIGKILL)

    def send(self, method, **params):
        number = next(self._ids)
        command = {"id": number, "method": method, "params": params, **self._tab}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != number:
            kind, event = message.get("method"), message.get("params", {})
            is_breach = event.get("entry", {}).get("source") == "security"
            if kind == "Runtime.exceptionThrown" or is_breach:
                self.complaints.append(event)
            elif kind == "Network.requestWillBeSent":
                self.urls.append(event["request"]["url"])
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE_S)[0], "Chromium hangs"
            data = self._process.stdout.read(1 << 16)
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, url, width=1200, scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 600}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        colours = {"name": "prefers-color-scheme", "value": scheme}
        self.send("Emulation.setEmulatedMedia", features=[colours])
        self.run("window.left = true")
        self.send("Page.navigate", url=url)
        wait_until(
            lambda: self.run("!window.left && document.readyState == 'complete'"), PATIENCE_S
        )

    def run(self, script):
        answer = self.send("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression):
        """The expression's value for each visible `node` that the selector finds."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.run(f"{nodes}.filter(node => node.checkVisibility()).map(node => {expression})")

    def text(self, selector):
        return "\n".join(self.each(selector, "node.textContent"))

    def wait_for(self, selector, words):
        try:
            wait_until(lambda: words in self.text(selector), PATIENCE_S)
        except AssertionError:
            raise AssertionError(
                (words, self.text("body > :not(script)"), self.complaints)
            ) from None

    def click(self, selector):
        assert self.each(selector, "(node.click(), 1)") == [1]

    def enter(self, selector, text):
        """Type over a field's text, and press Enter."""
        assert self.each(selector, "(node.focus(), node.select(), 1)") == [1]
        self.send("Input.insertText", text=text)
        self.send("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r")

    def screenshot(self, path):
        size = self.send("Page.getLayoutMetrics")["cssContentSize"]
        shot = self.send(
            "Page.captureScreenshot", captureBeyondViewport=True, clip=size | {"scale": 1}
        )
        path.write_bytes(base64.b64decode(shot["data"]))
