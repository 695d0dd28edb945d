"""The JSON of chat and completion replies, whole and in chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from msgspec.json import encode

from llmserve.api.choice import Choice, ScoredToken
from llmserve.text.vocabulary import Vocabulary

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Format(ABC):
    """The replies to one request. What is the same in all its chunks is encoded once."""

    _id_prefix: ClassVar[str]
    _whole_object: ClassVar[str]
    _chunk_object: ClassVar[str]

    def __init__(self, model_name: str, vocabulary: Vocabulary) -> None:
        self.id = f"{self._id_prefix}-{secrets.token_hex(12)}"
        self._vocabulary = vocabulary
        self._head = {"id": self.id, "created": int(time.time()), "model": model_name}
        chunk_head = encode(self._head | {"object": self._chunk_object})
        self._chunk_start = b"data: " + chunk_head[:-1] + b',"choices":['

    def whole(self, choices: list[Choice], texts: list[str], usage: Json) -> Json:
        entries = [
            self._entry(choice, self._whole_text(text))
            for choice, text in zip(choices, texts, strict=True)
        ]
        return self._head | {"object": self._whole_object, "choices": entries, "usage": usage}

    def chunk(self, choice: Choice, text: str, usage: bytes) -> bytes:
        """A server-sent event. `usage` comes from `usage_field`, or is empty."""
        return self._event(encode(self._entry(choice, self._chunk_text(text))), usage)

    def opening(self, choice: Choice, usage: bytes) -> bytes:
        """What precedes a choice's first chunk."""
        return b""

    def usage_chunk(self, usage: Json) -> bytes:
        return self._event(b"", usage_field(usage))

    def _event(self, entry: bytes, usage: bytes) -> bytes:
        return b"%b%b]%b}\n\n" % (self._chunk_start, entry, usage)

    def _entry(self, choice: Choice, fields: Json) -> Json:
        scored = choice.take_scored()
        fields["index"] = choice.index
        fields["logprobs"] = None if scored is None else self._logprobs(scored)
        fields["finish_reason"] = choice.finish_reason
        return fields

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: list[ScoredToken]) -> Json: ...


class ChatFormat(Format):
    _id_prefix = "chatcmpl"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def opening(self, choice: Choice, usage: bytes) -> bytes:
        delta = {"role": "assistant", "content": ""}
        entry = {"delta": delta, "index": choice.index, "logprobs": None, "finish_reason": None}
        return self._event(encode(entry), usage)

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def _logprobs(self, scored: list[ScoredToken]) -> Json:
        content = [
            self._token(token, logprob.chosen)
            | {"top_logprobs": [self._token(*alternative) for alternative in logprob.top]}
            for token, logprob, _ in scored
            if logprob
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        return {
            "token": self._vocabulary.label(token),
            "logprob": _finite(logprob),
            "bytes": list(self._vocabulary[token]),
        }


class CompletionFormat(Format):
    _id_prefix = "cmpl"
    _whole_object = _chunk_object = "text_completion"

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    _chunk_text = _whole_text

    def _logprobs(self, scored: list[ScoredToken]) -> Json:
        return {
            "tokens": [self._vocabulary.label(each.token) for each in scored],
            "token_logprobs": [each.logprob and _finite(each.logprob.chosen) for each in scored],
            "top_logprobs": [self._alternatives(each) for each in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _alternatives(self, scored: ScoredToken) -> dict[str, float] | None:
        if scored.logprob is None:
            return None
        by_label: dict[str, float] = {}
        for token, logprob in [*scored.logprob.top, (scored.token, scored.logprob.chosen)]:
            # Two tokens may be spelt alike; the likelier one comes first.
            by_label.setdefault(self._vocabulary.label(token), _finite(logprob))
        return by_label


def usage_field(usage: Json | None) -> bytes:
    return b',"usage":' + encode(usage)


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
