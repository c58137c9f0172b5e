"""The state of stepped runs between their steps, so that a step reads only what is new."""

import asyncio
from dataclasses import dataclass

from tailrace.engine.fold import fold
from tailrace.engine.state import RunState
from tailrace.ports import Journal
from tailrace.recorder import Recorder
from tailrace.tasks import until_available

_KEPT_SECONDS = 10
"""An orchestrator advances a run at once. One that is left longer costs the runner nothing."""


@dataclass(slots=True)
class _Kept:
    state: RunState
    position: int
    expiry: asyncio.TimerHandle


class PausedRuns:
    def __init__(self, journal: Journal, most: int) -> None:
        self._journal = journal
        self._most = most
        self._kept: dict[tuple[str, str], _Kept] = {}

    def keep(self, recorder: Recorder) -> None:
        """If the run has been released to wait for its next step."""
        state = recorder.state
        if state.released is None or state.released.reason not in ("model_step", "tool_step"):
            return
        self._take(key := (state.tenant, state.run))
        if len(self._kept) < self._most:
            expiry = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._take, key)
            self._kept[key] = _Kept(state, recorder.position, expiry)

    async def resume(self, tenant: str, run: str) -> Recorder | None:
        """The run as it is now, or None if it must be read from its beginning."""
        if (kept := self._take((tenant, run))) is None:
            return None
        newer = await until_available(lambda: self._journal.read(tenant, run, kept.position))
        if not newer or newer[0].events[0].ordinal != kept.state.ordinal + 1:
            return None  # It has been erased, say.
        for entry in newer:
            for event in entry.events:
                fold(kept.state, event)
        return Recorder(self._journal, kept.state, newer[-1].position)

    def _take(self, key: tuple[str, str]) -> _Kept | None:
        if kept := self._kept.pop(key, None):
            kept.expiry.cancel()
        return kept
