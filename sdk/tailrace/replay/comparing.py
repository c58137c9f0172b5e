"""Which parts of a fact the code decides, and how two starts of a run differ."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct, json, structs

from tailrace_schemas.conversation import ToolSpec
from tailrace_schemas.facts import RunStarted, ToolStarted

UNKNOWN_TEXT = "{from the record}"
"""Stands for what a function of the instructions would have fetched."""

_CIRCUMSTANCES = {
    *("held", "charge", "share"),  # Prices are the model's.
    *("latency_ms", "checksum", "redacted"),
    *("detail", "message"),  # For people, and they hold paths, times and others' words.
}
_NAMES = {
    "prompt": "input as the model sees it",
    "output_schema": "output type",
    "ceiling_usd": "budget",
    "max_output_tokens": "output_tokens",
    "media": "attachments",
}
_CONTEXT_CHARS = 60


class Change(NamedTuple):
    what: str
    recorded: str
    now: str


def decided(value: object) -> object:
    """A fact without its times, prices and notes. It needs no list of the kinds of fact."""
    if isinstance(value, ToolStarted) and value.business_key is not None:
        # It is made from the business key, and from how often other runs have undone that.
        value = structs.replace(value, idempotency_key="")
    match value:
        case Struct():
            fields = (name for name in value.__struct_fields__ if name not in _CIRCUMSTANCES)
            return type(value), {name: decided(getattr(value, name)) for name in fields}
        case tuple() if any(isinstance(each, Struct) for each in value):
            return [decided(each) for each in value]
        case datetime():
            return datetime
        case _:
            return _text(value)  # As JSON, where true is not 1, and a tuple is a list.


def changes(recorded: RunStarted, now: RunStarted) -> Iterator[Change]:
    if _fits(now.instructions, recorded.instructions):
        now = structs.replace(now, instructions=recorded.instructions)
    for name in now.__struct_fields__:
        was, has = getattr(recorded, name), getattr(now, name)
        if was == has:
            continue
        if name == "tools":
            yield from _tool_changes(was, has)
        elif _text(was) != _text(has):
            yield _change(_NAMES.get(name, name), was, has)


def _fits(pattern: str, text: str) -> bool:
    first, *rest = pattern.split(UNKNOWN_TEXT)
    if not rest or not text.startswith(first.rstrip("\n")):
        return False
    place = len(first.rstrip("\n"))
    *middle, last = (part.strip("\n") for part in rest)  # An empty part leaves no blank line.
    for part in middle:
        if (found := text.find(part, place)) < 0:
            return False
        place = found + len(part)
    return text[place:].endswith(last)


def _tool_changes(recorded: tuple[ToolSpec, ...], now: tuple[ToolSpec, ...]) -> Iterator[Change]:
    old, new = ({tool.name: tool for tool in tools} for tools in (recorded, now))
    if list(old) != list(new):
        yield Change("tools", ", ".join(old) or "none", ", ".join(new) or "none")
    for name in filter(new.__contains__, old):
        for part in ToolSpec.__struct_fields__:
            was, has = getattr(old[name], part), getattr(new[name], part)
            if _text(was) != _text(has):
                yield _change(f"{part} of {name}", was, has)


def _change(what: str, recorded: object, now: object) -> Change:
    was, has = (each if isinstance(each, str) else _text(each) for each in (recorded, now))
    return Change(what, *where_they_differ(was, has))


def where_they_differ(one: str, other: str) -> tuple[str, str]:
    """Each text without the long beginning and end that they share."""
    same = _shared(one, other)
    same_end = _shared(one[same:][::-1], other[same:][::-1])
    start, cut = max(0, same - _CONTEXT_CHARS), max(0, same_end - _CONTEXT_CHARS)

    def clipped(text: str) -> str:
        return "…" * (start > 0) + text[start : len(text) - cut] + "…" * (cut > 0)

    return clipped(one), clipped(other)


def _shared(one: str, other: str) -> int:
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _text(value: object) -> str:
    return json.encode(value, order="sorted").decode()
