"""Times one completion, and checks that the server did all the work that was asked."""

import time
from dataclasses import dataclass
from typing import Any

import msgspec

from llmserve.bench.event_stream import Endpoint, RequestFailed, post_completion


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    output_tokens: int
    temperature: float = 0.0


@dataclass(frozen=True)
class Timing:
    """Times are time.monotonic(). A chunk counts as a token even when it has no text."""

    sent_s: float
    first_token_s: float
    last_token_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    chunks: int
    text: str

    @property
    def ttft_s(self) -> float:
        return self.first_token_s - self.sent_s

    @property
    def tpot_s(self) -> float | None:
        """Mean time per token after the first; None if they all arrived together."""
        if self.output_tokens < 2 or self.last_token_s == self.first_token_s:
            return None
        return (self.last_token_s - self.first_token_s) / (self.output_tokens - 1)


class _Choice(msgspec.Struct):
    text: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


async def complete(endpoint: Endpoint, job: Job) -> Timing:
    body = {
        "model": endpoint.model,
        "prompt": job.prompt,
        "max_tokens": job.output_tokens,
        "temperature": job.temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    arrivals_s: list[float] = []
    texts: list[str] = []
    usages: list[_Usage] = []

    def on_event(data: bytes, arrived_s: float) -> None:
        if data in (b"[DONE]", b""):
            return
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RequestFailed(f"not a completion chunk ({error}): {data[:200]!r}") from error
        if chunk.error:
            raise RequestFailed(f"the stream ended in an error: {chunk.error}")
        if chunk.choices:
            arrivals_s.append(arrived_s)
            texts.append(chunk.choices[0].text or "")
        if chunk.usage:
            usages.append(chunk.usage)

    encoded = msgspec.json.encode(body)
    sent_s = time.monotonic()
    await post_completion(endpoint, encoded, on_event)
    if not arrivals_s or not usages:
        raise RequestFailed(
            f"the stream ended without {'usage' if arrivals_s else 'a token'}: the server broke "
            "off, or does not support stream and stream_options.include_usage"
        )
    usage = usages[-1]
    if (usage.prompt_tokens, usage.completion_tokens) != (len(job.prompt), job.output_tokens):
        raise RequestFailed(
            f"asked for {len(job.prompt)} tokens in and {job.output_tokens} out, but the server "
            f"counted {usage.prompt_tokens} and {usage.completion_tokens}: "
            "it must take token ids as they are, honour ignore_eos, and have room for both"
        )
    details = usage.prompt_tokens_details
    return Timing(
        sent_s=sent_s,
        first_token_s=arrivals_s[0],
        last_token_s=arrivals_s[-1],
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=(details and details.cached_tokens) or 0,
        output_tokens=usage.completion_tokens,
        chunks=len(arrivals_s),
        text="".join(texts),
    )
