"""Requests of many kinds, whose right answers are known, and the clients that send them."""

import asyncio
import random
from collections import Counter, defaultdict
from typing import Any

import openai

Body = dict[str, Any]

_WORDS = "river stone winter market engine letter garden signal harbour lamp orchard bridge"
_SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "words": {"type": "array", "maxItems": 6}},
    "required": ["title", "words"],
}
_KINDS: list[Body] = [
    {"temperature": 0},
    {"temperature": 0, "stop": ["\n\n", "ing the"]},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 0.8, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"temperature": 1, "n": 2},
    {"temperature": 0, "logprobs": True, "top_logprobs": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": _SCHEMA}}},
    {"temperature": 1, "extra_body": {"ignore_eos": True}},
]
_LEAVING_SHARE, _SLOW_SHARE = 0.15, 0.05
_LONGEST_WAIT_S = 300.0  # a request that takes longer counts as lost


def make_bodies(count: int, rng: random.Random) -> list[Body]:
    """Together far larger than the KV pools, and some with a beginning in common."""

    def words(most: int) -> str:
        return " ".join(rng.choices(_WORDS.split(), k=rng.randint(3, most)))

    systems = [f"You tell stories about these: {words(120)}." for _ in range(3)]
    return [
        {
            "messages": [
                {"role": "system", "content": rng.choice(systems)},
                {"role": "user", "content": f"Tell one with: {words(rng.choice([20, 80, 400]))}."},
            ],
            "max_tokens": rng.choice([1, 24, 64, 160]),
            "seed": index,
            **_KINDS[index % len(_KINDS)],
        }
        for index in range(count)
    ]


class Traffic:
    def __init__(self, sdk: openai.AsyncOpenAI, bodies: list[Body], rng: random.Random) -> None:
        self.outcomes: Counter[str] = Counter()
        self.problems: list[str] = []
        self._sdk, self._bodies, self._rng = sdk, bodies, rng
        self._answers: list[list[str]] = []

    async def learn_answers(self) -> None:
        """Two at a time, on a server that has had no fault."""
        for start in range(0, len(self._bodies), 2):
            pair = self._bodies[start : start + 2]
            self._answers += await asyncio.gather(*(self._ask(body, False) for body in pair))

    async def client(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            if await self.send() == "refused":
                await asyncio.sleep(1)

    async def send(self) -> str:
        rng = self._rng
        index, streams = rng.randrange(len(self._bodies)), rng.random() < 0.7
        leaves, pause_s = rng.random() < _LEAVING_SHARE, 5.0 * (rng.random() < _SLOW_SHARE)
        try:
            async with asyncio.timeout(rng.expovariate(1) if leaves else _LONGEST_WAIT_S):
                answer = await self._ask(self._bodies[index], streams, pause_s)
            outcome, detail = "same" if answer == self._answers[index] else "different", answer
        except TimeoutError:
            outcome, detail = "left" if leaves else "lost", ["no end"]
        except openai.APIError as error:
            refused = isinstance(error, openai.APIStatusError) and error.status_code in (429, 503)
            outcome, detail = "refused" if refused else "lost", [repr(error)]
        self.outcomes[outcome] += 1
        if outcome in ("lost", "different"):
            self.problems.append(f"request {index} was {outcome}: {detail}")
        return outcome

    async def _ask(self, body: Body, streams: bool, pause_s: float = 0.0) -> list[str]:
        """Each choice's text and finish reason, and the count of tokens."""
        create = self._sdk.chat.completions.create
        if not streams:
            reply = await create(model="soak", **body)
            texts = [f"{one.message.content or ''}|{one.finish_reason}" for one in reply.choices]
            return [*texts, str(reply.usage and reply.usage.completion_tokens)]
        pieces, tokens = defaultdict[int, str](str), None
        usage: Any = {"include_usage": True}
        async with await create(model="soak", stream=True, stream_options=usage, **body) as chunks:
            await asyncio.sleep(pause_s)
            async for chunk in chunks:
                tokens = chunk.usage.completion_tokens if chunk.usage else tokens
                for one in chunk.choices:
                    ending = f"|{one.finish_reason}" if one.finish_reason else ""
                    pieces[one.index] += (one.delta.content or "") + ending
        return [*(pieces[index] for index in sorted(pieces)), str(tokens)]
