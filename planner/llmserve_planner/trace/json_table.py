"""JSON Lines, as in Mooncake's traces: an object for each request. An array of them reads too."""

import json
import re
from collections.abc import Iterator

from llmserve_planner.trace.columns import find_columns, missing_names
from llmserve_planner.trace.table import Table
from llmserve_planner.user_files.cells import BadFile

_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")


def read_json(text: str, notes: list[str]) -> Table:
    rows, first = [], None
    for line, fields in _objects(text, notes):
        columns = find_columns(list(fields), line)
        if columns is None:
            raise missing_names(list(fields), line)
        first = first or columns
        if columns.time_name != first.time_name:
            raise BadFile(
                f"its time is under {columns.time_name or 'no key'}, and the first request's "
                f"under {first.time_name or 'no key'}. Use the same key throughout.",
                line,
            )
        cells = ["" if value is None else str(value).strip() for value in fields.values()]
        rows.append(columns.row(cells, line))
    if first is None:
        return Table([], None)
    notes += first.notes()
    return Table(rows, first.time_name, first.time_unit)


def _objects(text: str, notes: list[str]) -> Iterator[tuple[int, dict[str, object]]]:
    # With a fourth decimal, a fraction such as 1.234 cannot be taken for a thousand and more.
    decoder = json.JSONDecoder(parse_float=lambda number: _unmistakable(float(number)))
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            fields, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if line > 1 and text.find("\n", start) < 0:
                notes.append(f"Line {line}, the last, is cut short and is left out.")
                return
            problem = error.msg if isinstance(error, json.JSONDecodeError) else "too large a value"
            raise BadFile(f"not JSON ({problem}). Correct it, or delete it.", line) from error
        if not isinstance(fields, dict):
            raise BadFile("not a JSON object. Write one for each request.", line)
        yield line, fields


def _unmistakable(number: float) -> str:
    return f"{number}0" if re.fullmatch(r"\d+\.\d{3}", str(number)) else str(number)
