"""When each fact held, worked out from all that was stated, in whatever order it came."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple


class Statement(NamedTuple):
    id: str
    claim: str
    person: str
    trusted: bool
    many: bool
    valid_from: datetime
    valid_until: datetime | None
    said_at: datetime
    place: int
    """Within its write."""

    @property
    def voice(self) -> tuple[str, str, bool]:
        # Another person's is kept apart, or erasing them would take this one's away too.
        return self.claim, self.person, self.trusted


class Ending(NamedTuple):
    """For this time, what had been stated of a claim does not hold."""

    claim: str
    valid_from: datetime
    valid_until: datetime | None
    successor: str | None

    def stops(self, stated: Statement, at: datetime) -> bool:
        begun = stated.valid_from <= self.valid_from <= at
        return self.claim == stated.claim and begun and _lasts(self, at)


@dataclass(slots=True, eq=False)
class Span:
    """An unbroken time for which one claim held."""

    first: Statement
    valid_from: datetime
    valid_until: datetime | None = None
    successor: "Span | str | None" = None
    statements: dict[str, Statement] = field(default_factory=dict)


def spans_of(statements: Iterable[Statement], endings: Sequence[Ending]) -> list[Span]:
    """Of statements that may contradict each other. At any time the one begun last prevails."""
    ordered = sorted(statements, key=lambda s: (s.valid_from, s.said_at, s.place, s.claim, s.id))
    bounded: list[Statement | Ending] = [*ordered, *endings]
    moments = {at for each in bounded for at in (each.valid_from, each.valid_until) if at}
    waiting = ordered[::-1]
    live: list[Statement] = []
    spans: list[Span] = []
    running: dict[tuple[str, str, bool], Span] = {}
    for at in sorted(moments):
        live = [each for each in live if _lasts(each, at)]
        while waiting and waiting[-1].valid_from == at:
            live.append(waiting.pop())
        top = max((place for place, each in enumerate(live) if not each.many), default=0)
        holding = [
            each
            for place, each in enumerate(live)
            if (place >= top or each.claim == live[top].claim)
            and not any(ending.stops(each, at) for ending in endings)
        ]
        vouched = {each.voice for each in holding if each.trusted}
        before, running = running, {}
        for each in sorted(holding, key=lambda each: not each.trusted):
            voice = trusted if (trusted := (*each.voice[:2], True)) in vouched else each.voice
            if voice not in running and voice not in before:
                spans.append(Span(each, at))
                running[voice] = spans[-1]
            elif voice not in running:
                running[voice] = before.pop(voice)
            running[voice].statements[each.id] = each
        for span in before.values():
            span.valid_until = at
            if any(_lasts(each, at) for each in reversed(span.statements.values())):
                named = (each.successor for each in endings if each.stops(span.first, at))
                span.successor = next(named, None) or next(reversed(running.values()), None)
        live = _not_outdone(live)
    # One that never held is still a memory, so that it can be listed and forgotten.
    placed = {each for span in spans for each in span.statements}
    unheld = (each for each in ordered if each.id not in placed)
    return spans + [Span(s, s.valid_from, s.valid_from, None, {s.id: s}) for s in unheld]


def _lasts(what: Statement | Ending, at: datetime) -> bool:
    return what.valid_until is None or at < what.valid_until


def _not_outdone(live: list[Statement]) -> list[Statement]:
    """Without those that can never matter again, which keeps a long history linear."""
    kept: list[Statement] = []
    restated: set[object] = set()
    settled: set[str] = set()
    for each in reversed(live):
        if (each.voice, each.many) not in restated and settled <= {each.claim}:
            kept.append(each)
        if each.valid_until is None:
            restated.add((each.voice, each.many))
            if not each.many:
                settled.add(each.claim)
    return kept[::-1]
