"""An answer as CSV: a row for each option, with the JSON's keys."""

import csv
import io
from collections.abc import Iterator, Mapping
from typing import Any

from llmserve_planner.cloud.capacity_answer import Answer

_FORMULA_STARTS = ("=", "+", "-", "@")


def to_csv(answer: Answer) -> str:
    """Every row has the question and the notes, so that it can be read alone."""
    asked = answer.model_dump(exclude={"options", "others", "notes"})
    rows = [
        dict(_cells(option.model_dump() | asked | {"notes": " ".join(answer.notes)}))
        for option in answer.options
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _cells(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{name}_")
        elif isinstance(value, list):  # a spreadsheet would take 7-8 for a date
            yield prefix + name, " or ".join(map(str, value))
        elif isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
            yield prefix + name, f"'{value}"
        else:
            yield prefix + name, value
