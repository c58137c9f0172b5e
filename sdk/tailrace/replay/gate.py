"""The deploy gate: which of a deployment's runs today's code could not continue, and why."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from tailrace.agent import Agent
from tailrace.config import Settings
from tailrace.config_loader import configured_settings
from tailrace.driver import Hosted
from tailrace.driver.loop import cannot_continue
from tailrace.engine.endings import status_after
from tailrace.engine.fold import replay as folded
from tailrace.engine.state import RunState
from tailrace.errors import ConfigError, NotFound, RequestError
from tailrace.replay.divergence import Divergence
from tailrace.replay.offline import OfflineModel
from tailrace.replay.playing import Agents, Player, with_families
from tailrace.replay.recording import Events
from tailrace.replay.sealing import Outside, sealed
from tailrace.shapes import Misfit
from tailrace_schemas.api import RunSummary
from tailrace_schemas.facts import Status

if TYPE_CHECKING:
    from tailrace.client import Client

MAX_SAMPLE = 1000

_OPEN: tuple[Status, ...] = "outcome_unknown", "waiting", "queued", "running"
_ENDED: tuple[Status, ...] = "completed", "failed"
_AT_ONCE = 8


class Blocker(Struct, frozen=True):
    """A run that today's code could not continue, or could not have if it were still open."""

    tenant: str
    run_id: str
    agent: str
    agent_version: str
    status: Status
    in_flight: bool
    problem: str


@dataclass(slots=True)
class GateReport:
    in_flight: int = 0
    finished: int = 0
    blockers: list[Blocker] = field(default_factory=list)
    changes: list[Divergence] = field(default_factory=list)
    """Prompts, tools, models and limits: one example for each part of each version."""
    divergences: list[Divergence] = field(default_factory=list)
    """Runs that could go on, but would have taken another course."""

    @property
    def passed(self) -> bool:
        return not self.blockers


async def check(
    clients: "Client | Iterable[Client]",
    *agents: Agent[Any, Any],
    settings: Settings | None = None,
    pools: Collection[str] | None = None,
    sample: int = 20,
    hooks: bool = True,
) -> GateReport:
    """Hold each client's open runs, and each agent's latest `sample`, against these agents.

    With `pools`, the runs of other pools are left out. It only reads.
    """
    if not 0 <= sample <= MAX_SAMPLE:
        raise RequestError(f"sample is a number from 0 to {MAX_SAMPLE}.")
    agents = with_families(agents)
    gate = _Gate(agents, settings or configured_settings(), pools, hooks)
    for client in clients if isinstance(clients, Iterable) else [clients]:
        runs = await _open_runs(client) + await _sample(client, agents, sample)
        waiting = iter(dict.fromkeys(run.run_id for run in runs))
        async with asyncio.TaskGroup() as readers:
            for _ in range(_AT_ONCE):
                readers.create_task(gate.read_each(client, waiting))
    gate.report.blockers.sort(key=lambda each: (not each.in_flight, each.agent, each.run_id))
    return gate.report


async def _open_runs(client: "Client") -> list[RunSummary]:
    runs: list[RunSummary] = []
    # Twice, since a run may pass to a status that has just been listed.
    for status in _OPEN * 2:
        after = None
        while True:
            page = await client.runs(status=status, children=True, limit=1000, after=after)
            runs += page.runs
            if (after := page.next) is None:
                break
    return runs


async def _sample(client: "Client", agents: Agents, size: int) -> list[RunSummary]:
    """Only of the version that ran last: what an earlier rollout left behind holds up no other."""
    runs: list[RunSummary] = []
    names = {agent.name for agent in agents} | {spec.name for spec in await client.agents()}
    for name in sorted(names) if size else ():
        pages = [await client.runs(agent=name, status=s, children=True, limit=size) for s in _ENDED]
        ended = (run for page in pages for run in page.runs)
        latest = sorted(ended, key=lambda run: run.accepted_at, reverse=True)[:size]
        runs += [run for run in latest if run.agent_version == latest[0].agent_version]
    return runs


class _Gate:
    def __init__(
        self, agents: Agents, settings: Settings, pools: Collection[str] | None, hooks: bool
    ) -> None:
        self.report = GateReport()
        self._agents = {agent.name: agent for agent in agents}
        self._settings = settings
        self._pools = pools
        self._hooks = hooks
        self._listed: set[tuple[str, str, str]] = set()

    async def read_each(self, client: "Client", run_ids: Iterable[str]) -> None:
        for run_id in run_ids:
            try:
                async with aclosing(client.events(run_id, follow=False)) as reading:
                    events = [event async for event in reading]
            except NotFound:
                continue  # It was erased or reaped just now.
            await self._judge(events)

    async def _judge(self, events: Events) -> None:
        state, report = folded(events), self.report
        # A task that was refused at the door belongs to no pool.
        pool = state.accepted.pool
        if not pool or (self._pools is not None and pool not in self._pools):
            return
        in_flight = state.result is None
        report.in_flight += in_flight
        report.finished += not in_flight
        agent = self._agents.get(state.agent)
        problem = self._problem(agent, state) if agent else f"the agent {state.agent} is gone"
        if problem:
            run = state.tenant, state.run, state.agent, state.agent_version
            report.blockers.append(Blocker(*run, status_after(events[-1].data), in_flight, problem))
        if agent is None:
            return
        player = Player(events, [agent], self._settings, self._hooks)
        await player.play()
        for each in player.divergences:
            if each.changed is None:
                report.divergences += [] if problem else [each]
            elif (part := (each.agent, each.agent_version, each.changed)) not in self._listed:
                self._listed.add(part)
                report.changes.append(each)

    def _problem(self, agent: Agent[Any, Any], state: RunState) -> str | None:
        def model(alias: str) -> OfflineModel:
            if alias in self._settings.models or alias == getattr(agent.model, "name", None):
                return OfflineModel()
            raise ConfigError(f"No model has the alias {alias!r}.")

        # The runner's own test, so that the two cannot disagree.
        return cannot_continue(Hosted(agent, "", model), state) or _misfit(agent, state)


def _misfit(agent: Agent[Any, Any], state: RunState) -> str | None:
    """An input is validated as its run starts. A finished run stands for the next such task."""
    task = state.accepted
    matters = state.needs_setup if state.result is None else state.setup is not None
    if not matters or state.undoing or task.as_text or task.learns_from is not None:
        return None
    try:
        with suppress(Outside), sealed():
            agent.input.parse(task.input)
    except Misfit as misfit:
        return f"its input no longer fits: {misfit}"
    except Exception as error:
        return f"a validator of its input raises {type(error).__name__}"
    return None
