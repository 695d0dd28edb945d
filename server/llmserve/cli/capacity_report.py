"""Prints what to rent, in tables that fit 80 columns."""

import textwrap

from rich.console import Console
from rich.table import Table

from llmserve_planner.cloud import capacity_words as words
from llmserve_planner.cloud.capacity_answer import Answer
from llmserve_planner.units import format_count, format_seconds

_WIDEST_TEXT = 100


def print_answer(answer: Answer) -> None:
    # Machines' and models' names are the user's text, never markup.
    console = Console(markup=False, highlight=False, emoji=False)

    def say(text: str, style: str = "", indent: str = "") -> None:
        lines = textwrap.fill(
            text,
            min(console.width, _WIDEST_TEXT),
            initial_indent=indent,
            subsequent_indent=" " * 2 * len(indent),
            break_on_hyphens=False,
            break_long_words=False,
        )
        console.print(lines, style=style, soft_wrap=True)

    best = answer.options[0]
    for line in words.question(answer):
        say(line)
    console.print()
    say(
        f"Cheapest: {words.rental(best)}, {words.usd(best.usd_per_hour)} an hour, "
        f"{words.usd(best.usd_per_million_tokens)} a million output tokens ({words.basis(best)}).",
        "bold",
    )
    for table in (_costs(answer), _service(answer)):
        console.print()
        console.print(table)
    console.print()
    for line in words.legend(answer):
        say(line, "dim")
    console.print("\nThe plan for one machine of each", style="bold")
    for option in answer.options:
        console.print(f"  {option.plan_command}", soft_wrap=True)
    if answer.others:
        console.print(f"\nThe other {format_count(len(answer.others), 'size')}", style="bold")
    for text in words.passed_over(answer.others, answer.targets).values():
        say(text, indent="  ")
    for note in answer.notes:
        console.print()
        say(note, "yellow")


def _table(*headings: str, left: tuple[int, ...]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for index, heading in enumerate(("", *headings)):
        table.add_column(heading, justify="left" if index in left else "right", overflow="fold")
    return table


def _costs(answer: Answer) -> Table:
    table = _table("machine", "count", "an hour", "1M tokens", "error range", left=(1, 5))
    for rank, one in enumerate(answer.options, 1):
        table.add_row(
            str(rank),
            one.machine,
            f"{one.count:,}",
            words.usd(one.usd_per_hour),
            words.usd(one.usd_per_million_tokens),
            f"{words.span(one, 'count')}; {words.span(one, 'usd_per_hour')}",
        )
    return table


def _service(answer: Answer) -> Table:
    headings = ("layout", "p95 TTFT", "a token", "most tok/s", "used", "limit")
    table = _table(*headings, left=(1, 6))
    for rank, one in enumerate(answer.options, 1):
        table.add_row(
            str(rank),
            words.layout(one),
            format_seconds(one.predicted.ttft_p95_s),
            format_seconds(one.predicted.tpot_s),
            words.per_second(one.predicted.most_output_tokens_per_s),
            words.percent(one.utilisation),
            words.limit(one),
        )
    return table
