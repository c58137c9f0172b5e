"""Geometry for the SVG in templates. Lengths are percentages, so a chart fits any width."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from tailrace_gateway.console.waterfall import Row

COLOURS = 6
"""The series after these are drawn as one."""

_LONGEST_IDLE = 0.25
"""As a share of the time in which the run did something."""
_THINNEST = 0.8


class Bar(NamedTuple):
    start: float
    length: float


def timeline(rows: Sequence[Row], now: datetime) -> list[Bar]:
    """Long waits are shortened, or a day's wait for a person would leave the work invisible."""
    spans = [(row.began, max(row.began, row.ended or now)) for row in rows]
    at_work = {time: 0 for pair in spans for time in pair}
    for row, (began, ended) in zip(rows, spans, strict=True):
        if row.kind in ("model", "tool", "child"):
            at_work[began] += 1
            at_work[ended] -= 1
    times = sorted(at_work)
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(times)]
    working = list(zip(gaps, accumulate(at_work[time] for time in times), strict=False))
    longest = _LONGEST_IDLE * sum(gap for gap, workers in working if workers) or math.inf
    drawn = [0.0, *accumulate(gap if workers else min(gap, longest) for gap, workers in working)]
    scale = (100 - _THINNEST) / (drawn[-1] or 1)
    place = {time: scale * length for time, length in zip(times, drawn, strict=False)}
    return [
        Bar(round(place[began], 2), round(max(_THINNEST, place[ended] - place[began]), 2))
        for began, ended in spans
    ]


class Amount(NamedTuple):
    day: date
    name: str | None
    """None for the sum of names that are too small to list."""
    spent: Decimal
    estimated: Decimal
    """A part of `spent`."""


class Block(NamedTuple):
    name: str
    colour: int
    money: Literal["spent", "estimated", "held"]
    usd: Decimal
    top: float
    height: float


@dataclass
class Column:
    day: date
    bar: Bar
    blocks: list[Block] = field(default_factory=list)

    @property
    def middle(self) -> float:
        return round(self.bar.start + self.bar.length / 2, 2)


@dataclass
class Chart:
    columns: list[Column]
    ticks: list[tuple[Decimal, float]]
    """Each amount on the axis, with how far down it is."""
    colours: dict[str, int]
    limit_at: float | None

    @property
    def labelled(self) -> list[Column]:
        return self.columns[:: -math.ceil(len(self.columns) / 5)]


def stacked(
    days: Sequence[date],
    amounts: Iterable[Amount],
    held: tuple[date, Decimal],
    limit: Decimal | None = None,
) -> Chart:
    """A column for each day, of the largest names and the rest. What is held tops its day."""
    amounts = list(amounts)
    totals: defaultdict[str, Decimal] = defaultdict(Decimal)
    for each in amounts:
        if each.name is not None:
            totals[each.name] += each.spent
    largest = sorted(totals, key=lambda name: (-totals[name], name))[:COLOURS]
    colours = {name: colour for colour, name in enumerate(largest)}
    labels = dict(enumerate(largest)) | {COLOURS: "others"}
    piles: defaultdict[date, defaultdict[tuple[int, bool], Decimal]]
    piles = defaultdict(lambda: defaultdict(Decimal))
    for each in amounts:
        colour = COLOURS if each.name is None else colours.get(each.name, COLOURS)
        piles[each.day][colour, False] += each.spent - each.estimated
        piles[each.day][colour, True] += each.estimated
    heights = [sum(piles[day].values(), held[1] if day == held[0] else Decimal()) for day in days]
    highest = max(*heights, limit or Decimal())
    step = _round_step(highest / 5)

    steps = math.ceil(highest / step) or 4

    def down(usd: Decimal) -> float:
        return round(float(100 - 100 * usd / (steps * step)), 2)

    width, columns = 100 / len(days), []
    for place, day in enumerate(days):
        column = Column(day, Bar(round(width * (place + 0.15), 2), round(width * 0.7, 2)))
        parts = [
            Block(labels[colour], colour, "estimated" if guessed else "spent", usd, 0, 0)
            for (colour, guessed), usd in sorted(piles[day].items())
        ]
        if day == held[0]:
            parts.append(Block("calls in flight", COLOURS, "held", held[1], 0, 0))
        for part, top in zip(parts, accumulate(part.usd for part in parts), strict=True):
            if part.usd:
                bottom = down(top - part.usd)
                height = round(max(_THINNEST, bottom - down(top)), 2)  # Any cost can be seen.
                column.blocks.append(part._replace(top=round(bottom - height, 2), height=height))
        columns.append(column)
    ticks = [(step * n, down(step * n)) for n in range(steps + 1)]
    return Chart(columns, ticks, colours, None if limit is None else down(limit))


def _round_step(least: Decimal) -> Decimal:
    least = max(least, Decimal("0.0001")) if least else Decimal("0.25")
    steps = (Decimal(n).scaleb(least.adjusted()) for n in (1, 2, 5, 10))
    return next(step for step in steps if step >= least)


def meter(limit: Decimal, *parts: Decimal) -> list[Bar]:
    """Parts laid end to end along a limit, and cut off there."""
    ends = [min(100.0, float(100 * end / limit)) if limit else 0.0 for end in accumulate(parts)]
    return [Bar(round(start, 2), round(end - start, 2)) for start, end in pairwise([0.0, *ends])]
