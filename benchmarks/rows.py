"""The loads that are compared, and the figures taken from each."""

import re
from dataclasses import dataclass
from typing import Literal

from llmserve_planner.errors import LlmserveError

Figure = Literal["prefill", "decode", "throughput", "start"]


@dataclass(frozen=True)
class Row:
    """Each client sends one request, all at once."""

    name: str
    clients: int
    prompt_tokens: int
    output_tokens: int
    figures: tuple[Figure, ...]
    four_bit: bool = False
    """Whether 4-bit engines run it unasked."""

    @property
    def context_tokens(self) -> int:
        # Some servers want a spare position, and none has blocks larger than 128 tokens.
        return ((self.prompt_tokens + self.output_tokens) // 128 + 1) * 128


ROWS = {
    row.name: row
    for row in (
        Row("start", 1, 8, 1, ("start",)),
        Row("prefill", 1, 512, 1, ("prefill",), four_bit=True),
        Row("decode", 1, 8, 48, ("decode",), four_bit=True),
        Row("batch", 16, 128, 128, ("throughput",)),
        Row("long", 1, 4096, 24, ("prefill", "decode")),
        Row("essay", 4, 32, 192, ("throughput",)),
        Row("summary", 4, 384, 32, ("throughput",)),
        Row("translation", 4, 192, 192, ("throughput",)),
    )
}


def parse_row(text: str) -> Row:
    if text in ROWS:
        return ROWS[text]
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)/([1-9]\d*)", text)
    if not match:
        raise LlmserveError(
            f"There is no row {text!r}. Choose from {', '.join(ROWS)}, "
            "or give CLIENTSxPROMPT/OUTPUT, such as 4x64/256."
        )
    clients, prompt_tokens, output_tokens = map(int, match.groups())
    figures: tuple[Figure, ...] = ("prefill", "decode") if output_tokens > 1 else ("prefill",)
    return Row(
        text,
        clients,
        prompt_tokens,
        output_tokens,
        figures if clients == 1 else ("throughput",),
        four_bit=True,
    )
