"""Replay: the driver takes each step as far as it can offline, and the record does the rest."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from msgspec import structs

from tailrace.agent import Agent
from tailrace.config import Settings
from tailrace.config_loader import configured_settings
from tailrace.driver import Hosted, drive
from tailrace.driver.asking import request_of
from tailrace.driver.loop import cannot_continue
from tailrace.errors import ConfigError
from tailrace.program import ProgramModel
from tailrace.registry import route
from tailrace.replay.comparing import changes
from tailrace.replay.divergence import Divergence, of_course, of_setup, of_stranding
from tailrace.replay.offline import Offline, OfflineModel, ran_in_process
from tailrace.replay.recording import Events, Recording
from tailrace.replay.sealing import Outside, sealed
from tailrace.replay.tape import Diverged, Tape
from tailrace.replay.understudy import understudy
from tailrace_schemas import facts

type Agents = Sequence[Agent[Any, Any]]


@dataclass(frozen=True, slots=True)
class Replay:
    runs: int
    events: int
    decided: int
    """How many of the events the code decided again. The others came from the record."""
    divergences: tuple[Divergence, ...]
    skipped: tuple[str, ...]
    """Agents of child runs that are not here, such as another team's."""

    @property
    def identical(self) -> bool:
        return not self.divergences

    def assert_identical(self) -> None:
        __tracebackhide__ = True
        if self.divergences:
            raise AssertionError("\n\n".join(map(str, self.divergences)))


async def replay(
    recording: Recording | str | PathLike[str],
    *agents: Agent[Any, Any],
    settings: Settings | None = None,
    hooks: bool = True,
    ignore_setup: bool = False,
) -> Replay:
    """Run a recording against these agents, with no model call and no effect.

    Without `hooks`, the record answers for authorize rules and instructions functions.
    With `ignore_setup`, a changed prompt, list of tools, model or limit is no divergence.
    """
    if not isinstance(recording, Recording):
        recording = Recording.read(recording)
    agents = with_families(agents)
    known = {agent.name for agent in agents}
    if recording.agent not in known:
        raise ConfigError(
            f"The recording needs the agent {recording.agent[:64]}, "
            f"and the agents here are: {', '.join(sorted(known)) or 'none'}."
        )
    settings = settings or configured_settings()
    runs = [events for events in recording.runs.values() if events[0].agent in known]
    players = [Player(events, agents, settings, hooks) for events in runs]
    for player in players:
        await player.play()
    found = (each for player in players for each in player.divergences)
    return Replay(
        len(players),
        sum(map(len, runs)),
        sum(player.tape.matched for player in players),
        tuple(each for each in found if not (ignore_setup and each.changed)),
        tuple(sorted({events[0].agent for events in recording.runs.values()} - known)),
    )


def replay_sync(
    recording: Recording | str | PathLike[str], *agents: Agent[Any, Any], **options: Any
) -> Replay:
    """`replay`, for code that is not async."""
    return asyncio.run(replay(recording, *agents, **options))


def with_families(agents: Agents) -> tuple[Agent[Any, Any], ...]:
    return tuple(dict.fromkeys(each for agent in dict.fromkeys(agents) for each in agent.family()))


class Player:
    """One run. A child's result is given to its parent, and the child has a player of its own."""

    def __init__(self, events: Events, agents: Agents, settings: Settings, hooks: bool) -> None:
        self.tape = Tape(events, self._compare_starts)
        self.divergences: list[Divergence] = []
        self._state = self.tape.state
        self._settings = settings
        self._memos: dict[ProgramModel, dict[str, Any]] = {}
        self._understudies = {
            agent.spec_under(settings.pins).version: understudy(agent, self.tape, hooks=hooks)
            for agent in agents
            if agent.name == self._state.agent
        }
        self._offline = Offline(self.tape, lambda name: self._agent.tools.get(name))

    @property
    def _agent(self) -> Agent[Any, Any]:
        """Of several with one name, the version that wrote this part of the record, or the last."""
        *_, last = self._understudies.values()
        return self._understudies.get(self._state.agent_version, last)

    async def play(self) -> None:
        tape, host = self.tape, self._offline.host()
        while tape.head is not None:
            if tape.is_due:
                hosted = self._hosted()
                try:
                    with sealed():
                        await drive(host, hosted, tape)
                    continue
                except Outside:
                    pass
                except Diverged as diverged:
                    self.divergences.append(self._explained(hosted, diverged))
                    return
            if divergence := await self._programs_objection():
                self.divergences.append(divergence)
                return
            tape.take()

    async def _programs_objection(self) -> Divergence | None:
        """A model's reply is given, but a program's is code, and is decided again."""
        recorded, model, state = self.tape.upcoming, self._agent.model, self._state
        if not (isinstance(model, ProgramModel) and isinstance(recorded, facts.ModelReplied)):
            return None
        if recorded.aside or state.started.model != model.name:
            return None
        request = request_of(state, memo=self._memos.setdefault(model, {}))
        try:
            with sealed():
                reply = (await model.prepare(request).send()).reply
        except (Exception, Outside) as error:
            return of_course(state, recorded, f"raises {type(error).__name__}")
        was = recorded.reply
        same_calls = [call.id for call in reply.calls] == [call.id for call in was.calls]
        # A guard may have changed the answer, or have refused it.
        if was.stop == "refused" or (same_calls and (recorded.redacted or reply.text == was.text)):
            return None
        return of_course(state, recorded, structs.replace(recorded, reply=reply))

    def _explained(self, hosted: Hosted, diverged: Diverged) -> Divergence:
        recorded = self.tape.upcoming
        assert recorded is not None
        if problem := cannot_continue(hosted, self._state):
            return of_stranding(self._state, recorded, problem)
        return of_course(self._state, recorded, diverged.instead)

    def _hosted(self) -> Hosted:
        agent, pins = self._agent, self._settings.pins
        alias, *fallbacks = self._aliases()
        return Hosted(
            agent,
            alias,
            self._offline.model,
            input_is_valid=ran_in_process(self._state),
            fallbacks=tuple(fallbacks),
            fragments={each.name: each.version(pins) for each in agent.fragments},
        )

    def _aliases(self) -> tuple[str, ...]:
        """Today's, if the configuration says. No model is built, so no key is needed."""
        began, wanted, models = self.tape.upcoming, self._agent.model, self._settings.models
        if not isinstance(began, facts.RunStarted):
            return ("",)
        if isinstance(wanted, str) and not ran_in_process(self._state):  # There a caller chooses.
            in_class = [alias for alias, config in models.items() if wanted in config.classes]
            if wanted not in models and began.model in in_class:
                wanted = began.model  # Which of a class can do the job, only the models know.
            if wanted in models or in_class:
                return route(self._agent, wanted, models, lambda _: OfflineModel())
        return began.model, *began.fallbacks

    def _compare_starts(self, recorded: facts.RunStarted, now: facts.RunStarted) -> None:
        # A guard put placeholders in it; or this is a move, and the model never sees it.
        if "input" in self.tape.ruled or self._state.setup is not None:
            now = structs.replace(now, prompt=recorded.prompt)
        self.divergences += (of_setup(self._state, each) for each in changes(recorded, now))
