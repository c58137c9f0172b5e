"""Printing that treats all text as text: never as markup, never as a terminal's control codes."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from cyclopts import Parameter
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

Flag = Annotated[bool, Parameter(negative="", show_default=False)]

# Controls, lone surrogates, and the characters that break or reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 10_000
_WORD = 64


def _console(*, stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH  # One record a line, for grep.
    return console


out = _console(stderr=False)
err = _console(stderr=True)


def print_json(answer: object) -> None:
    # ASCII only, so that no control character reaches a terminal.
    out.out(json.dumps(msgspec.to_builtins(answer), indent=2))


def plain(text: str, style: str = "") -> Text:
    """The text, with anything that a terminal would obey spelt out."""
    return Text(_UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text), style)


def one_line(text: str, style: str = "", *, limit: int = 2000) -> Text:
    """Up to `limit` characters, on one line, so that it cannot pose as another line of ours."""
    shown = text[:limit].replace("\n", "\\n").replace("\t", "\\t")
    rest = f"… ({len(text):,} characters)" if len(text) > limit else ""
    return plain(shown + rest, style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str | Text]], *, empty: str
) -> RenderableType:
    """Columns of text. Ids and amounts stay whole, even if a row then passes the screen's edge."""
    cells = [[one_line(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    if not cells:
        return Text(empty, "dim")
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for position, heading in enumerate(headings):
        words = " ".join([heading, *(row[position].plain for row in cells)]).split()
        grid.add_column(heading, min_width=min(_WORD, max(map(len, words))), overflow="fold")
    for row in cells:
        grid.add_row(*row)
    return grid


def paged(page: RenderableType, more: str | None) -> RenderableType:
    return Group(page, Text(f"For more, add --after {more}", "dim")) if more else page


def pretty(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h" if seconds < 2 * 86400 else f"{seconds / 86400:.0f} d"


def age(moment: datetime) -> str:
    seconds = max(0.0, (datetime.now(UTC) - moment).total_seconds())
    return f"{seconds:.0f} s" if seconds < 120 else duration(seconds)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
