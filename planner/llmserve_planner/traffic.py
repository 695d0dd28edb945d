"""The requests that a plan is made for: all alike, or a trace's."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

from llmserve_planner.load import quantile
from llmserve_planner.trace import Trace

# A longer trace is sampled in stretches, which keep its bursts, from its start to its end.
_STRETCHES = 8
_STRETCH_REQUESTS = 80


@dataclass(frozen=True)
class Traffic:
    lengths: tuple[tuple[int, int], ...]  # prompt and output tokens
    gaps_s: tuple[float, ...] = ()  # empty: requests arrive at random
    longest: int = 0  # of all the requests, sampled or not

    @classmethod
    def alike(cls, prompt_tokens: int, output_tokens: int) -> Self:
        return cls(((prompt_tokens, output_tokens),), longest=prompt_tokens + output_tokens)

    @classmethod
    def from_trace(cls, trace: Trace, context: int) -> Self:
        trace = trace.within(context)
        lengths, gaps_s = trace.lengths, trace.gaps_s
        picks: range | list[int] = range(len(lengths))
        if len(lengths) > _STRETCHES * _STRETCH_REQUESTS:
            starts = (len(lengths) * part // _STRETCHES for part in range(_STRETCHES))
            picks = [start + step for start in starts for step in range(_STRETCH_REQUESTS)]
        return cls(
            tuple(lengths[pick] for pick in picks),
            tuple(gaps_s[pick] for pick in picks if pick < len(gaps_s)),
            longest=max(map(sum, lengths)),
        )

    @cached_property
    def prompt_tokens(self) -> int:
        return round(fmean(prompt for prompt, _ in self.lengths))

    @cached_property
    def output_tokens(self) -> float:
        return fmean(output for _, output in self.lengths)

    @cached_property
    def long_prompt_tokens(self) -> int:
        """A tenth of the prompts are longer, so no p95 TTFT is below this one's prefill."""
        return round(quantile(sorted(prompt for prompt, _ in self.lengths), 0.9))
