"""Requests on the record. Each repeats the history, so only what is new in it is kept."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from typing import Any

from msgspec.json import encode

from tailrace_schemas.events import Event
from tailrace_schemas.proxied import Piece, ProxyRequested


class Prefixes:
    """Every prefix of every field so far, since a client may interleave several conversations."""

    def __init__(self) -> None:
        self._first_in: dict[bytes, int] = {}

    def pieces_of(self, request: Mapping[str, Any], ordinal: int) -> dict[str, Piece]:
        """For the event that will have this ordinal."""
        return {name: self._piece(name, value, ordinal) for name, value in request.items()}

    def _piece(self, name: str, value: Any, ordinal: int) -> Piece:
        single = not isinstance(value, list)
        items, base, kept = [value] if single else value, 0, 0
        prefix = blake2b(encode(name), digest_size=16)
        for length, item in enumerate(items, 1):
            prefix.update(b"," + encode(item))
            if (first := self._first_in.setdefault(prefix.digest(), ordinal)) != ordinal:
                base, kept = first, length
        return Piece(tuple(items[kept:]), base, kept, single)


def prompts_in(events: Iterable[Event[Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The ordinal and the whole body of each proxied request, from one run's events."""
    earlier: dict[tuple[int, str], list[Any]] = {}
    for event in events:
        if isinstance(event.data, ProxyRequested):
            body = {}
            for name, piece in event.data.fields.items():
                kept = earlier[piece.base, name][: piece.kept] if piece.kept else []
                items = earlier[event.ordinal, name] = [*kept, *piece.added]
                body[name] = items[0] if piece.single else items
            yield event.ordinal, body
