"""A request's progress."""

from array import array

from llmserve.engine.speculation import Guesser
from llmserve.instance.grammar import Constraint
from llmserve.instance.messages import Logprob, Request


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = array("i", request.prompt)  # the prompt, then the output
        self.computed = 0  # how many of them are in the KV cache
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []  # of its full blocks, as far as they have been needed
        self.published = 0  # how many of its blocks have been offered to the prefix cache
        self.cached_tokens: int | None = None  # known once it is first admitted
        self.scheduled_s: float | None = None  # when that was
        self.prompt_logprobs: list[Logprob] = []
        self.guesser = Guesser()
        self.constraint: Constraint | None = None

    def draft(self, room: int) -> list[int]:
        """Guesses at the next tokens. Those that a grammar dictates are certain."""
        if self.constraint and (forced := self.constraint.forced_tokens()):
            return forced[:room]
        return self.guesser.draft(self.tokens, room)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def first_prediction(self) -> int:
        """The first position whose logits are still needed."""
        if self.request.prompt_logprobs and not self.generated:
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1
