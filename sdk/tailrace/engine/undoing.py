"""What a run that fails has to undo, the latest effect first."""

from tailrace.engine.state import CallState, RunState, Write


def next_undo(state: RunState) -> Write | None:
    return next((write for write in reversed(state.writes) if write.undoable), None)


def unsettled(state: RunState) -> CallState | None:
    return next((call for call in state.calls if call.phase != "done" and call.bears_on_undo), None)


def has_work(state: RunState) -> bool:
    return unsettled(state) is not None or next_undo(state) is not None


def was_undone(state: RunState) -> bool:
    """Whether any effect was undone, or may have been, so that the conversation is untrue."""
    return (
        any(call.undoes and call.intent for call in state.calls)
        or any(child.undoes for child in state.children.values())
        or any(effect.status == "undone" for effect in state.effects.values())
    )
