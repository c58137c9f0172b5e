"""The moments at which a runner could die, and stores that kill it at one of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.ports import Fenced
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact


class Moment(NamedTuple):
    """Such as before storing the fifth event.

    Events are counted, not appends: how they are grouped depends on what a run had to wait for.
    """

    side: Literal["before", "after"]
    doing: Literal["storing", "changing"]
    number: int


class Fuse:
    """Lists the moments at which a crash leaves different things behind, and blows at one.

    A crash is a fence: the driver then does nothing more, as a dead process would.
    """

    def __init__(self, blows_at: Moment | None) -> None:
        self.moments: list[Moment] = []
        self.blew = ""
        """When, in words."""
        self._blows_at = blows_at
        self._done: Counter[str] = Counter()
        self._runner: Literal["none", "alive", "dead"] = "none"

    @contextmanager
    def runner(self) -> Iterator[None]:
        """Outside this it is the gateway that writes, which is not the agent's to survive."""
        self._runner = "alive"
        with suppress(Fenced):
            yield
        self._runner = "none"

    @contextmanager
    def around(
        self, doing: Literal["storing", "changing"], what: str, count: int = 1
    ) -> Iterator[None]:
        done = self._done[doing]
        self._done[doing] += count
        numbers = range(done + 1, done + count + 1)
        self._reach(Moment("before", doing, numbers[0]), numbers, what)
        yield
        self._reach(Moment("after", doing, numbers[-1]), numbers, what)

    def _reach(self, moment: Moment, numbers: range, what: str) -> None:
        if self._runner == "alive":
            self.moments.append(moment)
            if any(moment._replace(number=each) == self._blows_at for each in numbers):
                self._runner, self.blew = "dead", f"{moment.side} {moment.doing} {what}"
        if self._runner == "dead":
            raise Fenced(f"The runner was crashed {self.blew}.")


class FusedJournal(MemoryJournal):
    def __init__(self, fuse: Fuse) -> None:
        super().__init__()
        self.fuse = fuse

    async def append(self, events: Sequence[Event[Fact]], after: int) -> int:
        with self.fuse.around("storing", _named(events[-1]), len(events)):
            return await super().append(events, after)


class FusedKeys(MemoryKeyValue):
    def __init__(self, fuse: Fuse) -> None:
        super().__init__()
        self.fuse = fuse

    async def swap(self, key: str, value: bytes, revision: int) -> int | None:
        with self.fuse.around("changing", "a business key"):
            return await super().swap(key, value, revision)


def _named(event: Event[Fact]) -> str:
    name = event.type.removeprefix("tailrace.").removesuffix(".v1")
    tool = getattr(event.data, "tool", None)
    return f"{name} of {tool}" if tool else name
