"""Undoing an effect: an ordinary call of the tool's undo, or a child run that undoes its own."""

from tailrace.driver.delegation import delegate
from tailrace.driver.shift import Shift
from tailrace.engine.children import undoer_id
from tailrace.engine.state import Write
from tailrace_schemas.facts import Child, UndoBegun


def begin_undo(shift: Shift, write: Write) -> None:
    state = shift.state
    if write.call is not None:
        shift.recorder.record(UndoBegun(write.key, write.call.name))
        return
    # The child's journal has ended, so a new run takes up its past, in the child's own pool.
    child = state.children[write.key]
    run = undoer_id(state, child.run)
    delegate(shift, [Child(run, child.agent, child.input, origin=child.run, undoes=child.run)])
