"""What a run that fails has to undo, the latest effect first."""

from tailrace.engine.state import CallState, RunState, Write


def next_undo(state: RunState) -> Write | None:
    return next((write for write in reversed(state.writes) if write.undoable), None)


def unsettled(state: RunState) -> CallState | None:
    """An undo under way, or a call that must be undone if it turns out to have happened."""
    for call in state.calls:
        may_need_undo = call.in_doubt and call.intent is not None and call.intent.undoable
        if call.phase != "done" and (call.undoes is not None or may_need_undo):
            return call
    return None


def has_work(state: RunState) -> bool:
    return unsettled(state) is not None or next_undo(state) is not None


def was_undone(state: RunState) -> bool:
    """Whether any effect was undone, or may have been, so that the conversation is untrue."""
    return (
        any(call.undoes and call.intent for call in state.calls)
        or any(child.undoes for child in state.children.values())
        or any(effect.status == "undone" for effect in state.effects.values())
    )
