"""A run and all the runs below it, as one JSONL file: a header, and then each one's events."""

import codecs
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import Raw, Struct

from tailrace.engine.fold import fold
from tailrace.engine.state import RunState
from tailrace.errors import InvalidInput
from tailrace_schemas.conversation import ToolCall
from tailrace_schemas.events import FACT_TYPES, FORMAT_VERSION, Event, opened
from tailrace_schemas.facts import (
    ChildrenRequested,
    Fact,
    ModelReplied,
    RunAccepted,
    RunResult,
)

MAX_RECORDING_BYTES = 256 << 20
RECORDING_TYPE = "application/jsonl"

type Events = Sequence[Event[Fact]]

_EVENT = msgspec.json.Decoder(Event[Raw])
_UNREADABLE = ValueError, RecursionError
_CANNOT_FOLLOW = AssertionError, AttributeError, LookupError, ValueError


class Header(Struct, frozen=True):
    format: Literal["tailrace.recording"]
    version: int
    runs: dict[str, int]
    """How many events each run has, so that a file which was cut short is noticed."""


@dataclass(frozen=True, slots=True)
class Recording:
    runs: Mapping[str, Events]
    """By id. The first is the run that was exported, and the others descend from it."""

    @classmethod
    def of(cls, events: Iterable[Event[Fact]]) -> Self:
        runs: dict[str, list[Event[Fact]]] = {}
        for event in events:
            runs.setdefault(event.run, []).append(event)
        if not runs:
            raise InvalidInput("A recording needs at least one event.")
        return cls(runs)

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        try:
            with Path(path).open("rb") as file:
                return cls.parse(file.read(MAX_RECORDING_BYTES + 1), str(path))
        except OSError as error:
            raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None

    @classmethod
    def parse(cls, data: bytes, name: str = "The recording") -> Self:
        """Raises InvalidInput, naming the line at fault."""
        if len(data) > MAX_RECORDING_BYTES:
            raise InvalidInput(f"{name} is over the limit of {MAX_RECORDING_BYTES >> 20} MiB.")
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's `>` saves
            data = data.decode("utf-16", errors="replace").encode()
        numbered = enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
        lines = ((number, line) for number, line in numbered if line.strip())
        header = _header(next(lines, (1, b""))[1], name)
        runs: dict[str, list[Event[Fact]]] = {run: [] for run in header.runs}
        for event in _events(lines, name):
            runs.setdefault(event.run, []).append(event)
        for run, events in runs.items():
            if len(events) != (promised := header.runs.get(run, 0)):
                raise InvalidInput(
                    f"{name} was cut short or edited: it has {len(events)} events of "
                    f"{run[:64]}, and its first line says {promised}. Export the run again."
                )
        return cls(runs)

    def encode(self) -> bytes:
        lines = [msgspec.json.encode(event) for events in self.runs.values() for event in events]
        return encode_lines({run: len(events) for run, events in self.runs.items()}, lines)

    def write(self, path: str | PathLike[str]) -> None:
        """A new file is readable by its owner alone, as it holds what a user said."""
        try:
            Path(path).touch(0o600)
            Path(path).write_bytes(self.encode())
        except OSError as error:
            raise InvalidInput(f"Cannot write {path}: {error.strerror}.") from None

    @property
    def events(self) -> Events:
        """Of the exported run itself; so too all that follows."""
        return next(iter(self.runs.values()))

    @property
    def run_id(self) -> str:
        return self.events[0].run

    @property
    def agent(self) -> str:
        return self.events[0].agent

    @property
    def task(self) -> RunAccepted:
        first = self.events[0].data
        assert isinstance(first, RunAccepted)
        return first

    @property
    def result(self) -> RunResult | None:
        last = self.events[-1].data
        return last if isinstance(last, RunResult) else None

    @property
    def calls(self) -> list[ToolCall]:
        """All that the model asked for, in order, whether or not they were let run."""
        replies = (e.data.reply for e in self.events if isinstance(e.data, ModelReplied))
        return [call for reply in replies if reply.stop == "tool_calls" for call in reply.calls]


def encode_lines(counts: dict[str, int], events: Iterable[bytes]) -> bytes:
    header = msgspec.json.encode(Header("tailrace.recording", FORMAT_VERSION, counts))
    return b"\n".join([header, *events, b""])


def offspring(events: Events) -> Iterator[str]:
    """The runs that this one asked for: its children, and the extraction of its facts."""
    for event in events:
        match event.data:
            case ChildrenRequested(children=children):
                yield from (child.run for child in children)
            case RunResult(extraction=str(run)):
                yield run


def _header(line: bytes, name: str) -> Header:
    try:
        header = msgspec.json.decode(line, type=Header)
    except _UNREADABLE:
        header = None
    if header is None or min(header.runs.values(), default=0) < 1:
        what = "is not a recording" if line else "is empty"
        raise InvalidInput(f"{name} {what}. Make one with `tailrace runs export RUN`.")
    if header.version > FORMAT_VERSION:
        raise InvalidInput(f"{name} has format {header.version}, which needs a newer Tailrace.")
    return header


def _events(lines: Iterable[tuple[int, bytes]], name: str) -> Iterator[Event[Fact]]:
    states: dict[str, RunState] = {}
    for number, line in lines:
        where = f"{name}, line {number}"
        try:
            raw = _EVENT.decode(line)
            if raw.type not in FACT_TYPES:
                raise InvalidInput(f"{where}: the event {raw.type[:80]!r} needs a newer Tailrace.")
            event = opened(raw)
        except _UNREADABLE as error:
            raise InvalidInput(f"{where} is not an event: {str(error)[:200]}") from None
        empty = RunState(event.tenant, event.user, event.run, event.agent, event.traceparent)
        state = states.setdefault(event.run, empty)
        if not _follows(state, event):
            raise InvalidInput(f"{where}: this event cannot follow those before it in its run.")
        yield event


def _follows(state: RunState, event: Event[Fact]) -> bool:
    if event.ordinal != state.ordinal + 1 or state.result is not None:
        return False
    try:
        fold(state, event)
    except _CANNOT_FOLLOW:
        return False
    return isinstance(event.data, RunAccepted) == (event.ordinal == 1)
