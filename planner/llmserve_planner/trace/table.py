"""A trace as text cells, whichever format it came in."""

from dataclasses import dataclass
from typing import NamedTuple

from llmserve_planner.user_files.cells import Cell


class Row(NamedTuple):
    time: Cell
    prompt: Cell
    output: Cell
    length_unknown: bool = False  # a recorded request that was refused, or failed


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    time_name: str | None  # None: there is no such column
    time_unit: str | None = None  # if the names settle it
    delimiter: str = ","
