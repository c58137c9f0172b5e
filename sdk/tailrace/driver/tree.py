"""A run and its children in one process, where no gateway begins them or wakes their parent."""

import asyncio

from tailrace.driver.host import Host, Hosted
from tailrace.driver.loop import claim, drive
from tailrace.driver.shift import Ending, log
from tailrace.engine.children import beginning
from tailrace.engine.learning import extraction_of
from tailrace.engine.state import RunState
from tailrace.errors import RunCancelled
from tailrace.ports import Journal
from tailrace.recorder import Recorder
from tailrace_schemas.facts import Child, ChildFinished


async def run_tree(host: Host, hosted: Hosted, journal: Journal, recorder: Recorder) -> Ending:
    """Drive a run to its result, and its children whenever it waits for them."""
    state = recorder.state
    try:
        while True:
            claim(recorder, hosted, "library", wake=0, delivery=1)
            ending = await drive(host, hosted, recorder)
            if state.result is not None:
                if state.result.extraction is not None:
                    await _extract(host, hosted, journal, state)
                return ending
            async with asyncio.TaskGroup() as children:
                for child in state.live_children():
                    children.create_task(_run_child(host, hosted, journal, recorder, child))
    except asyncio.CancelledError:
        if state.result is None:
            recorder.end(error=RunCancelled("The caller cancelled the run.").info)
        await recorder.commit()
        raise


async def _extract(host: Host, hosted: Hosted, journal: Journal, source: RunState) -> None:
    state, accepted = extraction_of(source)
    recorder = Recorder(journal, state)
    recorder.record(accepted)
    await run_tree(host, hosted, journal, recorder)
    if state.result is not None and (error := state.result.error):
        log.warning("No facts were extracted from %s: %s", source.run, error.code)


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
