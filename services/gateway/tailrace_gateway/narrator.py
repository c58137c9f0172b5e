"""The leading gateway turns the journal into spans, so a runner's crash loses none of them."""

import asyncio
import logging
from collections import OrderedDict
from typing import NoReturn

from msgspec import Raw

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import TailraceError
from tailrace.telemetry.story import Story
from tailrace.telemetry.tracer import Tracing
from tailrace_schemas import events
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact

log = logging.getLogger("tailrace.gateway")

_MOST_STORIES = 20_000
_MOST_BEHIND = 20_000


class Narrator:
    """A run that it meets midway, as a new leader does, is first read back from the journal."""

    def __init__(self, bus: Bus, tracing: Tracing) -> None:
        self._journal = JetStreamJournal(bus)
        self._models = bus.settings.models
        self._tracing = tracing
        self._stories: OrderedDict[str, Story] = OrderedDict()
        self._behind: dict[str, tuple[str, int, int]] = {}
        """For each run that is to be read back: its tenant, and the first and last event untold."""
        self._has_fallen_behind = asyncio.Event()

    def hear(self, event: Event[Raw]) -> None:
        # A runner may have put anything in a record, and that must not stop the coordinator.
        try:
            self._hear(event)
        except (ValueError, OverflowError, RecursionError) as error:
            log.warning("No span is made of event %s: %s", event.id, type(error).__name__)

    def _hear(self, event: Event[Raw]) -> None:
        run = event.run
        if event.ordinal == 1 and self._tracing.samples(event.traceparent):
            self._keep(run, Story(event, self._models, self._tracing.add))
        if (story := self._stories.get(run)) is not None:
            story.hear(events.opened(event) if event.type in events.FACT_TYPES else event)
            if story.is_over:
                del self._stories[run]
            else:
                self._stories.move_to_end(run)
        elif run in self._behind:
            self._behind[run] = *self._behind[run][:2], event.ordinal
        elif len(self._behind) < _MOST_BEHIND and self._tracing.samples(event.traceparent):
            self._behind[run] = event.tenant, event.ordinal, event.ordinal
            self._has_fallen_behind.set()

    def _keep(self, run: str, story: Story) -> None:
        self._stories[run] = story
        if len(self._stories) > _MOST_STORIES:
            self._stories.popitem(last=False)

    async def keep_up(self) -> NoReturn:
        while True:
            await self._has_fallen_behind.wait()
            self._has_fallen_behind.clear()
            for run in list(self._behind):
                try:
                    await self._read_back(run)
                except (
                    TailraceError,
                    ValueError,
                    KeyError,
                    OverflowError,
                    RecursionError,
                ) as error:
                    log.warning("Spans of %s are missing: %s", run, type(error).__name__)
                finally:
                    del self._behind[run]

    async def _read_back(self, run: str) -> None:
        tenant, first, _ = self._behind[run]
        past: list[Event[Fact]] = []
        position = 0
        # More may be heard while it is read.
        while len(past) < self._behind[run][2]:
            if not (entries := await self._journal.read(tenant, run, position)):
                return  # It has been erased.
            position = entries[-1].position
            news = [event for entry in entries for event in entry.events]
            past[news[0].ordinal - 1 :] = news  # A revision begins afresh.
        heard = past[: self._behind[run][2]]
        story = Story(heard[0], self._models, lambda *_: None)
        for event in heard:
            if event.ordinal == first:
                story.emit = self._tracing.add
            story.hear(event)
        if not story.is_over:
            self._keep(run, story)
