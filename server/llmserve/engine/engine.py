"""A step: schedule, run the model, sample, finish."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from llmserve._kernels import Team
from llmserve.engine.arrays import Floats
from llmserve.engine.model import Chunk, Model
from llmserve.engine.sampling import NO_TOKEN, Prediction, logprob, sample
from llmserve.engine.scheduler import Scheduler, Work
from llmserve.engine.sequence import Sequence
from llmserve.engine.weight_file import WeightFile
from llmserve.instance.backend import BackendConfig
from llmserve.instance.messages import Load, Logprob, Output, Request
from llmserve_planner.step_policy import KV_BLOCK_TOKENS

_FEWEST_LOGIT_ROWS = 16  # scoring a prompt reads the head's weights once for so many tokens


class Engine:
    def __init__(self, config: BackendConfig, team: Team) -> None:
        if config.weights_path is None:
            raise ValueError("the native engine needs converted weights")
        kv_blocks = -(-config.kv_tokens // KV_BLOCK_TOKENS)
        self._team = team
        self._max_context = min(config.max_context, config.kv_tokens)
        self._model = Model(
            WeightFile(Path(config.weights_path)),
            team,
            config.kv_cache,
            kv_blocks,
            step_tokens=max(config.step_tokens, config.max_batch),
            logit_rows=max(config.max_batch, _FEWEST_LOGIT_ROWS),
        )
        self._scheduler = Scheduler(
            kv_blocks, config.max_batch, config.step_tokens, config.prefix_cache, config.speculation
        )
        self._sequences: dict[int, Sequence] = {}

    def add(self, request: Request) -> None:
        self._check(request)
        self._sequences[request.id] = sequence = Sequence(request)
        self._scheduler.waiting.append(sequence)

    def abort(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._scheduler.remove(sequence)

    def load(self) -> Load:
        return self._scheduler.load()

    def step(self) -> list[Output]:
        step = self._scheduler.schedule()
        if not step:
            return []
        chunks = [_chunk(work) for work in step]
        states = self._model.forward(chunks)

        first, rows, predictions, sampled = 0, list[int](), list[Prediction](), list[Work]()
        for work, chunk in zip(step, chunks, strict=True):
            sequence, end = work.sequence, first + chunk.predictions
            sequence.computed += work.tokens
            draws = 0 if sequence.pending else 1 + len(work.draft)
            self._score_prompt(sequence, states[first : end - draws])
            if draws:
                sampled.append(work)
                rows += range(end - draws, end)
                predictions += (Prediction(sequence, work.draft[:i]) for i in range(draws))
            first = end
        drawn = iter(sample(self._team, self._model.logits(states[rows]), predictions))
        return [self._extend(work, list(islice(drawn, 1 + len(work.draft)))) for work in sampled]

    def _score_prompt(self, sequence: Sequence, states: Floats) -> None:
        scores, request = sequence.prompt_logprobs, sequence.request
        for logits in self._each_logits(states):
            scores.append(logprob(logits, request.prompt[len(scores) + 1], request.logprobs or 0))

    def _each_logits(self, states: Floats) -> Iterator[Floats]:
        for first in range(0, len(states), self._model.logit_rows):
            yield from self._model.logits(states[first : first + self._model.logit_rows])

    def _extend(self, work: Work, drawn: list[tuple[int, Logprob | None]]) -> Output:
        """Take drawn tokens for as long as the guesses before them were right.

        Each was drawn just as it would have been alone, so guessing never changes the output.
        """
        sequence, request = work.sequence, work.sequence.request
        output = Output(request.id, [], logprobs=None if request.logprobs is None else [])
        if not sequence.generated:
            output.cached_tokens = sequence.cached_tokens or 0
            output.prompt_logprobs = sequence.prompt_logprobs if request.prompt_logprobs else None
        for index, (token, score) in enumerate(drawn if request.max_tokens else []):
            if token == NO_TOKEN:
                output.finish, output.error = "error", "The model's logits were not finite."
                break
            sequence.tokens.append(token)
            output.tokens.append(token)
            if output.logprobs is not None and score is not None:
                output.logprobs.append(score)
            if token in request.stop_tokens:
                output.finish = "stop"
            if output.finish or work.draft[index : index + 1] != [token]:
                break
            sequence.computed += 1
        if work.draft:
            sequence.guesser.learn(len(work.draft), accepted=len(output.tokens) - 1)
        if not output.finish and sequence.generated == request.max_tokens:
            output.finish = "length"
        if output.finish:
            self.abort(request.id)
        return output

    def _check(self, request: Request) -> None:
        how, vocab = request.sampling, self._model.shape.vocab
        ids = [*request.prompt, *(token for token, _ in how.logit_bias)]
        if not request.prompt or request.max_tokens < 0:
            raise ValueError("A request needs a prompt, and a max_tokens of 0 or more.")
        if len(request.prompt) + request.max_tokens > self._max_context:
            raise ValueError(
                f"The maximum context length is {self._max_context} tokens, but the request has "
                f"{len(request.prompt)} and asks for {request.max_tokens} more. Shorten it."
            )
        if min(ids) < 0 or max(ids) >= vocab:
            raise ValueError(f"Token ids must be from 0 to {vocab - 1}.")
        in_range = 0 <= how.top_p <= 1 and 0 <= how.min_p <= 1 and 0 <= how.seed < 2**64
        if not (
            in_range and how.temperature >= 0 and how.top_k >= 0 and how.repetition_penalty > 0
        ):
            raise ValueError(f"A sampling setting is out of range: {how}.")
        if request.id in self._sequences:
            raise ValueError(f"Request {request.id} is already running.")


def _chunk(work: Work) -> Chunk:
    sequence = work.sequence
    end = sequence.computed + work.tokens
    predictions = max(0, end - max(sequence.computed, sequence.first_prediction))
    tokens = [*sequence.tokens[sequence.computed : end], *work.draft]
    return Chunk(tokens, sequence.computed, sequence.blocks, predictions + len(work.draft))
