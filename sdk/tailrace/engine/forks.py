"""Forks: the past that one copies, and the later writes that it must not repeat."""

from collections.abc import Callable, Sequence

import msgspec

from tailrace.engine.state import RunState
from tailrace_schemas import names
from tailrace_schemas.conversation import ToolCall
from tailrace_schemas.facts import EarlierWrite, Fact, ModelReplied


def before_step(past: Sequence[Fact], step: int) -> Sequence[Fact]:
    """All that came before the model's reply of that number; everything, if there is none."""
    replies = (
        n for n, fact in enumerate(past) if isinstance(fact, ModelReplied) and not fact.aside
    )
    return past[: next((n for count, n in enumerate(replies, 1) if count == step), len(past))]


def call_digest(tool: str, arguments: str) -> str:
    """The same however the JSON is spaced or ordered."""
    try:
        value = msgspec.json.decode(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return names.digest(tool, arguments)
    return names.digest(tool, msgspec.json.encode(value, order="sorted").decode())


def later_writes(
    origin: RunState, shared: RunState, restore: Callable[[str, bool], str]
) -> tuple[EarlierWrite, ...]:
    """`shared` is the fork, with its copy of the past. `restore` gives the origin's real values."""

    def digest(call: ToolCall) -> str:
        return call_digest(call.name, restore(call.arguments, True))

    status = {key: effect.status for key, effect in origin.effects.items()}

    def fates(keys: tuple[str, ...]) -> set[str]:
        return {status.get(key, "done") for key in keys}

    made = [
        EarlierWrite(
            digest(write.call),
            write.key,
            restore(write.content, False) if fate == {"done"} else None,
        )
        for write in origin.writes[len(shared.writes) :]
        if write.call is not None and (fate := fates(write.below or (write.key,))) != {"undone"}
    ]
    reads = {tool.name for tool in origin.started.tools if tool.effect == "read"}
    is_live = origin.result is None
    unsure = [
        EarlierWrite(digest(call.call), "")
        for call in origin.calls
        if call.undoes is None
        and call.result is None
        and (
            call.in_doubt
            or (is_live and (call.children or call.call.name not in reads))
            or fates(origin.effects_below(call)) - {"undone"}
        )
    ]
    return (*made, *unsure, *(origin.fork.later_writes if origin.fork else ()))
