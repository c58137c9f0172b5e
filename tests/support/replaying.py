"""Every run that a test makes in its own process must replay identically, once the test has passed.

A test whose runs cannot says why, with `@pytest.mark.no_replay("...")`.
`replay_deployment` does the same for all the runs of a deployment.
"""

import asyncio
from dataclasses import dataclass, field
from itertools import count, takewhile

import pytest

from tailrace.config import Settings
from tailrace.driver.shift import Shift
from tailrace.recorder import Recorder
from tailrace.replay import Recording, replay


@dataclass
class Seen:
    events: dict = field(default_factory=dict)
    agents: list = field(default_factory=list)
    settings: Settings | None = None

    def recording(self):
        """Through the file's format, and as far as it has no gap."""
        known = takewhile(self.events.__contains__, count(1))
        return Recording.parse(Recording.of(self.events[each] for each in known).encode())


class Witness:
    """Sees what any Recorder stores or reads, whatever the journal, and so needs no I/O."""

    def __init__(self, patch):
        self.runs = {}
        send, over, begin = Recorder._send, Recorder.over.__func__, Shift.__init__

        async def sending(recorder):
            events = recorder._sending
            await send(recorder)
            self._note(events)

        def reading(cls, journal, entries, **options):
            self._note([event for entry in entries for event in entry.events])
            return over(cls, journal, entries, **options)

        def beginning(shift, host, hosted, recorder, *rest):
            begin(shift, host, hosted, recorder, *rest)
            if type(recorder) is Recorder:  # Not a test's own replay.
                seen = self._seen(recorder.state)
                seen.agents.append(hosted.agent)
                seen.settings = hosted.settings

        patch.setattr(Recorder, "_send", sending)
        patch.setattr(Recorder, "over", classmethod(reading))
        patch.setattr(Shift, "__init__", beginning)

    def _seen(self, of):
        return self.runs.setdefault((of.tenant, of.run), Seen())

    def _note(self, events):
        for event in events:
            known = self._seen(event).events
            if known.get(event.ordinal, event).writer != event.writer:  # The id is used again.
                for later in [each for each in known if each > event.ordinal]:
                    del known[later]
            known[event.ordinal] = event

    async def replay_all(self):
        replayed = [seen for seen in self.runs.values() if seen.agents and 1 in seen.events]
        for seen in replayed:
            # The tests' rules and instructions read their tests' state, which has moved on.
            options = {"settings": seen.settings or Settings(), "hooks": False}
            (await replay(seen.recording(), *seen.agents, **options)).assert_identical()
        return len(replayed)


def pytest_configure(config):
    config.addinivalue_line("markers", "no_replay(why): its runs are not replayed afterwards")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    # The simulation uses its ids again and again; tests/replay replays its schedules.
    if item.get_closest_marker("no_replay") or item.path.parent.name == "simulation":
        return (yield)
    with pytest.MonkeyPatch.context() as patch:
        witness = Witness(patch)
        result = yield
    if witness.runs:
        # With a factory, the test's own loop stays the current one for its fixtures.
        replayed = asyncio.run(witness.replay_all(), loop_factory=asyncio.new_event_loop)
        item.user_properties.append(("replayed", replayed))
    return result


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    if replayed := sum(dict(each.user_properties).get("replayed", 0) for each in reports):
        terminalreporter.write_line(f"{replayed} runs were replayed identically.")
