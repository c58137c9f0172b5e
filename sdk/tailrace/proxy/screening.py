"""Guarding requests. Each repeats the history, so an item is checked only when it is first seen."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.json import decode, encode

from tailrace.models.media import NO_LOAD, Load
from tailrace.proxy.apis import Api, Json

type Guard = Callable[[str], Awaitable[str]]
"""From JSON text to the same as a model may see it; or it raises GuardBlocked."""

_SIGNED = "thinking", "redacted_thinking", "reasoning"
_BINARY = {"image": "source", "document": "source", "image_url": "image_url", "file": "file"}
_BINARY |= {"input_image": "image_url", "input_file": "file_data"}


@dataclass(frozen=True, slots=True)
class Screened:
    sent: Any
    recorded: Any
    """Without what no guard can read: a provider's signed reasoning, and media."""
    load: Load = NO_LOAD


class Screen:
    def __init__(self, api: Api, guard: Guard) -> None:
        self.api = api
        self._guard = guard
        self._seen: dict[bytes, Screened] = {}
        self._one_at_a_time = asyncio.Lock()

    async def request(self, request: Json) -> Screened:
        async with self._one_at_a_time:
            keys = {name: _keys(name, value) for name, value in request.items()}
            new = {
                key: (name, item)
                for name, value in request.items()
                for key, item in zip(keys[name], _items(value), strict=True)
                if key not in self._seen
            }
            # In a thread, since an image may have to be scaled.
            loads = await asyncio.to_thread(lambda: [self.api.bounded(*it) for it in new.values()])
            for (key, (name, item)), load in zip(new.items(), loads, strict=True):
                self._seen[key] = await self._guarded(item, load, name == self.api.history)
        sent, recorded, load = {}, {}, NO_LOAD
        for name, value in request.items():
            items = [self._seen[key] for key in keys[name]]
            is_list = isinstance(value, list)
            sent[name] = [each.sent for each in items] if is_list else items[0].sent
            recorded[name] = [each.recorded for each in items] if is_list else items[0].recorded
            load = sum((each.load for each in items), load)
        return Screened(sent, recorded, load)

    async def _guarded(self, item: Any, load: Load, in_history: bool) -> Screened:
        readable = _readable(item) if in_history else item
        if isinstance(item, str | dict | list):
            text = encode(readable).decode()
            if (guarded := await self._guard(text)) != text:
                readable = decode(guarded)
                item = _restored(item, readable) if in_history else readable
        return Screened(msgspec.Raw(encode(item)), readable, load)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _keys(name: str, value: Any) -> list[bytes]:
    return [blake2b(encode((name, item)), digest_size=16).digest() for item in _items(value)]


def _opaque(block: Json) -> set[str]:
    """The keys whose values the provider must get back exactly."""
    kind = block.get("type")
    if kind in _SIGNED:
        return block.keys() - {"type"}
    match block:
        case {"source": {"type": "text"}}:
            return set()
        case {"type": str(kind)} if kind in _BINARY:
            return {_BINARY[kind]}
    return {"extra_content", "reasoning_details"}


# Only these hold blocks. Anything else, such as a call's arguments, is data whatever it looks like.
_NESTING = "content", "output", "tool_calls"


def _readable(item: Any) -> Any:
    if isinstance(item, list):
        return [_readable(each) for each in item]
    if not isinstance(item, dict):
        return item
    opaque = _opaque(item)
    return {k: _readable(v) if k in _NESTING else v for k, v in item.items() if k not in opaque}


def _restored(item: Any, guarded: Any) -> Any:
    if isinstance(item, list):
        return [_restored(*pair) for pair in zip(item, guarded, strict=True)]
    if not isinstance(item, dict):
        return guarded
    opaque = _opaque(item)
    kept = {k: _restored(item[k], v) if k in _NESTING else v for k, v in guarded.items()}
    return kept | {k: v for k, v in item.items() if k in opaque}
