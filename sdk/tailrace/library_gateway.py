"""What the gateway does for a deployment's runs, done in process: sessions and child runs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from tailrace.driver import Host, Hosted, claim, drive
from tailrace.driver.session import Ending
from tailrace.engine.children import beginning
from tailrace.engine.sessions import joining
from tailrace.engine.state import RunState
from tailrace.errors import RunCancelled
from tailrace.ports import Journal
from tailrace.recorder import Recorder
from tailrace_schemas.facts import Child, ChildFinished, SessionJoined

type _SessionKey = tuple[str, str, str | None]

_conversations: dict[_SessionKey, SessionJoined] = {}
"""Kept for the life of the process."""
_turns: WeakValueDictionary[tuple[int, _SessionKey], asyncio.Lock] = WeakValueDictionary()


@asynccontextmanager
async def turn_in_session(state: RunState) -> AsyncIterator[SessionJoined]:
    key = state.tenant, state.user, state.accepted.session
    async with _turns.setdefault((id(asyncio.get_running_loop()), key), asyncio.Lock()):
        try:
            yield _conversations.get(key) or joining(None)
        finally:
            _conversations[key] = joining(state)


async def run_tree(host: Host, hosted: Hosted, journal: Journal, recorder: Recorder) -> Ending:
    """Drive a run to its result, and its children whenever it waits for them."""
    state = recorder.state
    try:
        while True:
            claim(recorder, hosted, "library", wake=0, delivery=1)
            ending = await drive(host, hosted, recorder)
            if state.result is not None:
                return ending
            async with asyncio.TaskGroup() as children:
                for child in state.live_children():
                    children.create_task(_run_child(host, hosted, journal, recorder, child))
    except asyncio.CancelledError:
        if state.result is None:
            recorder.end(error=RunCancelled("The caller cancelled the run.").info)
        await recorder.commit()
        raise


async def _run_child(
    host: Host, hosted: Hosted, journal: Journal, parent: Recorder, child: Child
) -> None:
    state, first = beginning(parent.state, child, pool="")
    recorder = Recorder(journal, state)
    for fact in first:
        recorder.record(fact)
    try:
        await run_tree(host, hosted, journal, recorder)
    finally:
        if state.result is not None:
            parent.record(ChildFinished(state.result))
