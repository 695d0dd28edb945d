"""The service as a client sees it, through the openai SDK."""

import contextlib
import threading

import openai

from llmserve.ray_serve.upstream import NODE_HEADER
from scripts.checking import PATIENCE_S, wait_for

URL = "http://127.0.0.1:8000"
KEY = "check-ray"
MODEL = "checked"


class Chat:
    """One streamed reply, read on a thread of its own. It is never retried."""

    def __init__(self, tokens: int, url: str = URL, key: str = KEY, prompt: str = "Hello") -> None:
        self.node = ""
        self.chunks = 0
        self.whole = False
        self.error: Exception | None = None
        self._leaving = False
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE_S)
        self._thread = threading.Thread(
            target=self._read, args=(client, prompt, tokens), daemon=True
        )
        self._thread.start()

    @property
    def ended(self) -> bool:
        return not self._thread.is_alive()

    def begun(self) -> "Chat":
        wait_for("a first token", lambda: self.chunks > 1 or self.ended)
        return self

    def end(self) -> "Chat":
        wait_for("a reply to end", lambda: self.ended)
        return self

    def leave(self) -> None:
        self._leaving = True

    def _read(self, client: openai.OpenAI, prompt: str, tokens: int) -> None:
        try:
            with (
                contextlib.closing(client),
                client.chat.completions.create(
                    model=MODEL,
                    messages=[{"role": "user", "content": prompt}],
                    max_completion_tokens=tokens,
                    stream=True,
                    stream_options={"include_usage": True},
                    extra_body={"ignore_eos": True},
                ) as stream,
            ):
                self.node = stream.response.headers.get(NODE_HEADER.decode(), "")
                for chunk in stream:
                    if self._leaving:
                        return
                    self.chunks += 1
                    if chunk.usage:
                        self.whole = chunk.usage.completion_tokens == tokens
        except Exception as error:  # the checks say which they expect
            self.error = error
