"""Holding a result to its run's acceptance, which the gateway signed and a runner cannot change."""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Raw

from tailrace.postgres import Connection, Pool
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, RunAccepted, RunResult

_REMEMBERED = 20_000
_ACCEPTED = "SELECT id, agent, user_id, task_id FROM runs WHERE id = ANY ($1)"

type Told = tuple[Event[Raw], Fact]


class Acceptances:
    """The latest are kept in memory, so that a short run costs no query."""

    def __init__(self, db: Connection | Pool) -> None:
        self._db = db
        self._known: OrderedDict[str, tuple[str, ...]] = OrderedDict()

    async def bear_out(self, told: Sequence[Told]) -> list[bool]:
        """False for each result that names another run, agent, user or task."""
        known, ended = self._known, set()
        for event, fact in told:
            if isinstance(fact, RunAccepted):
                known[event.run] = event.agent, event.user, fact.task_id
            elif isinstance(fact, RunResult):
                ended.add(event.run)
        if older := [run for run in ended if run not in known]:
            for run, *accepted in await self._db.fetch(_ACCEPTED, older):
                known[run] = tuple(accepted)
        verdicts = self._verdicts(told)
        for run in ended:
            known.pop(run, None)
        while len(known) > _REMEMBERED:
            known.popitem(last=False)
        return verdicts

    def _verdicts(self, told: Sequence[Told]) -> list[bool]:
        return [
            not isinstance(fact, RunResult)
            or (
                fact.run_id == event.run
                and self._known.get(event.run) == (event.agent, event.user, fact.task_id)
            )
            for event, fact in told
        ]
