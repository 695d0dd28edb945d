"""A piece of a file as text, with its line, so that a refusal can point at it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from llmserve_planner.errors import LlmserveError


class BadFile(LlmserveError):
    """`naming` puts the file's name in front."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Cell(NamedTuple):
    text: str
    line: int

    def error(self, problem: str) -> BadFile:
        shown = repr(self.text[:40]) + "..." * (len(self.text) > 40)
        return BadFile(f"{shown if self.text else 'an empty cell'} {problem}", self.line)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BadFile as error:
        line = f", line {error.line}" if error.line else ""
        raise LlmserveError(f"{path}{line}: {error}") from error


def name_lines(lines: list[int]) -> str:
    more = f" and {len(lines) - 3:,} more" if len(lines) > 3 else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:3]))}{more}"
