"""One choice of a reply: an instance's outputs go in, and text comes out."""

from dataclasses import dataclass
from typing import NamedTuple

from llmserve.api.errors import ApiError
from llmserve.instance.messages import Logprob, Output, Request
from llmserve.text.detokenizer import Detokenizer
from llmserve.text.stop_strings import StopStrings
from llmserve.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class TextOptions:
    stop_strings: list[str]
    show_control: bool
    continues_prompt: bool  # a completion does; a chat reply starts a text of its own
    echo: bool


class ScoredToken(NamedTuple):
    token: int
    logprob: Logprob | None  # None for the first token of a prompt
    offset: int  # of its text within the choice's, in characters


class Choice:
    def __init__(
        self,
        index: int,
        request: Request,
        prompt_text: str | None,
        vocabulary: Vocabulary,
        options: TextOptions,
    ) -> None:
        self.index = index
        self.request = request
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self._prompt_text = prompt_text
        self._vocabulary = vocabulary
        self._echo = options.echo
        continues = request.prompt if options.continues_prompt else ()
        self._detokenizer = Detokenizer(vocabulary, continues, options.show_control)
        self._stops = StopStrings(options.stop_strings)
        self._started = False
        self._offset = 0
        self._scored: list[ScoredToken] = []

    def advance(self, output: Output) -> str:
        """The text that `output` makes certain. Sets `finish_reason` when there is no more."""
        if output.finish == "error":
            raise ApiError(f"Generation failed: {output.error}", None, "generation_failed", 500)
        text = "" if self._started else self._start(output)
        stop_position = len(output.tokens) - 1 if output.finish == "stop" else None
        # Token by token, so that the counts are the same however the outputs were merged.
        for position, token in enumerate(output.tokens):
            self.completion_tokens += 1
            piece = "" if position == stop_position else self._detokenizer.add(token)
            if output.logprobs:
                self._scored.append(ScoredToken(token, output.logprobs[position], self._offset))
                self._offset += len(piece)
            text += self._stops.add(piece)
            if self._stops.stopped:
                self.finish_reason = "stop"
                return text
        if output.finish:
            self.finish_reason = output.finish
            text += self._stops.flush()
        return text

    def take_scored(self) -> list[ScoredToken] | None:
        """The log-probabilities since the last call, if the request asks for them."""
        if self.request.logprobs is None:
            return None
        scored, self._scored = self._scored, []
        return scored

    def _start(self, output: Output) -> str:
        self._started = True
        self.cached_tokens = output.cached_tokens
        if not self._echo:
            return ""
        text, offsets = self._prompt_with_offsets()
        self._offset = len(text)
        if self.request.prompt_logprobs:
            logprobs = [None, *(output.prompt_logprobs or ())]
            rows = zip(self.request.prompt, logprobs, offsets, strict=True)
            self._scored = [ScoredToken(*row) for row in rows]
        return text

    def _prompt_with_offsets(self) -> tuple[str, list[int]]:
        written = self._prompt_text
        detokenizer = Detokenizer(self._vocabulary, show_control=True)
        pieces, offsets, offset = [], [], 0
        for token in self.request.prompt:
            piece = detokenizer.add(token)
            pieces.append(piece)
            offsets.append(offset)
            # The tokenizer may have added what the client did not write, such as BOS.
            if written is None or written.startswith(piece, offset):
                offset += len(piece)
            elif token not in self._vocabulary.control_ids:
                offset = min(offset + len(piece), len(written))
        return "".join(pieces) if written is None else written, offsets
