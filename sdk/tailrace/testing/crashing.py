"""Crashing an agent at every step boundary, to see whether any effect is repeated or lost."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from copy import copy
from dataclasses import dataclass, replace
from inspect import isawaitable
from typing import Any, NamedTuple, Unpack

from msgspec import structs

from tailrace.agent import Agent, RunOptions
from tailrace.budget import RunCeiling
from tailrace.config_loader import load_settings
from tailrace.driver import Host, Hosted
from tailrace.engine.state import RunState
from tailrace.errors import ConfigError
from tailrace.guards import guardrail_for
from tailrace.hosting import hosting
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.library import run_here
from tailrace.ports import Fenced
from tailrace.replay.playing import with_families
from tailrace.residents import residents_here
from tailrace.testing.fuse import Fuse
from tailrace.testing.trials import Trial
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, RunAccepted

type Effects = Callable[[Any], Iterable[object] | Awaitable[Iterable[object]]]

_TAKEN_OVER = {"journal", "keys", "tracer", "budget_policy", "session"}


class Crash(NamedTuple):
    moment: str
    ending: str
    """`completed`, an error's code, or why the run waits for a person."""
    repeated: tuple[str, ...]
    lost: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class CrashReport:
    ending: str
    """Of the run that was not crashed; so too the effects."""
    effects: tuple[str, ...]
    crashes: tuple[Crash, ...]

    @property
    def parked(self) -> list[Crash]:
        """Safe, but the run needs a person. A `reconcile` on the tool would spare them."""
        return [each for each in self.crashes if each.ending == "outcome_unknown" != self.ending]

    @property
    def unsafe(self) -> list[Crash]:
        return [each for each in self.crashes if each.repeated or each.lost]

    def assert_safe(self) -> None:
        __tracebackhide__ = True
        if self.unsafe:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        lines = [
            f"{len(self.crashes)} crashes: {len(self.unsafe)} unsafe, {len(self.parked)} parked."
        ]
        for crash in self.crashes:
            found = [
                *(f"repeats {effect}" for effect in crash.repeated),
                *(f"loses {effect}" for effect in crash.lost),
                *([f"ends as {crash.ending}"] if crash.ending != self.ending else []),
            ]
            lines += [f"A crash {crash.moment} {', and '.join(found)}."] if found else []
        return "\n".join(lines)


async def crash_test[Input](
    agent: Agent[Input, Any],
    input: Input,
    *,
    fresh_deps: Callable[[], Any] | None = None,
    effects: Effects | None = None,
    **options: Unpack[RunOptions],
) -> CrashReport:
    """Run once whole, and once more for each moment at which a runner could die.

    Each run has deps of its own: from `fresh_deps`, or else from the agent's lifespan.
    `effects` lists, from those deps, what has happened in the world. Without it, each return
    from a `write` or `irreversible` tool counts as an effect. The tools really run.
    """
    if refused := sorted(options.keys() & _TAKEN_OVER):
        raise ConfigError(f"crash_test takes no {refused[0]}=.")
    if "deps" in options:
        raise ConfigError("Each crash needs a world of its own: give fresh_deps=, a function.")
    settings = options.setdefault("settings", options.get("settings") or load_settings())
    guardrail = options.setdefault("guardrail", guardrail_for(settings))
    models = {agent: options.get("model", agent.model)}
    family = with_families([agent, *options.get("agents", ())])
    hosted = [hosting(a, models.get(a, a.model), settings, residents_here()) for a in family]
    first = await _acceptance(agent, input, options)
    assert isinstance(first.data, RunAccepted)
    # No deadline, since the clock skips the waits.
    accepted = structs.replace(first.data, task_source="crash_test", deadline=None)

    async def attempt(fuse: Fuse) -> tuple[str, list[str]]:
        async with AsyncExitStack() as world:
            deps = fresh_deps() if fresh_deps else None
            if fresh_deps is None and agent.lifespan is not None:
                deps = await world.enter_async_context(agent.lifespan())
            before = await _observed(effects, deps)
            host = Host(guardrail, RunCeiling(), MemoryKeyValue(), memory=options.get("memory"))
            ready = [await _with_deps(each, agent, deps, world) for each in hosted]
            trial = Trial(host, ready, options.get("approve"), fuse)
            # A new id, so that no receiver takes this run's calls for an earlier one's.
            run = f"run_{uuid.uuid4().hex}"
            empty = RunState(first.tenant, first.user, run, first.agent, first.traceparent)
            state = await trial.run(empty, [accepted])
            seen = await _observed(effects, deps) - before if effects else _writes(trial)
            return _ending(state), list(seen.elements())

    ending, whole = await attempt(unblown := Fuse(None))
    if ending != "completed" and not whole:
        raise AssertionError(
            f"With no crash the run ends as {ending}, so there is nothing to test."
        )
    crashes = []
    for moment in unblown.moments:
        ended, seen = await attempt(fuse := Fuse(moment))
        if fuse.blew:
            lost = _beyond(whole, seen) if ended == ending else ()
            crashes.append(Crash(fuse.blew, ended, _beyond(seen, whole), lost))
    return CrashReport(ending, tuple(whole), tuple(crashes))


def crash_test_sync[Input](agent: Agent[Input, Any], input: Input, **options: Any) -> CrashReport:
    """`crash_test`, for code that is not async."""
    return asyncio.run(crash_test(agent, input, **options))


async def _with_deps(
    hosted: Hosted, root: Agent[Any, Any], deps: object, world: AsyncExitStack
) -> Hosted:
    """As in library mode, a child shares the root's deps unless it has a lifespan of its own."""
    if (lifespan := hosted.agent.lifespan) is not None and lifespan != root.lifespan:
        deps = await world.enter_async_context(lifespan())
    return replace(hosted, deps=deps, input_is_valid=hosted.agent is root)


class _FirstEvent(MemoryJournal):
    event: Event[Fact]

    async def append(self, events: Sequence[Event[Fact]], after: int) -> int:
        self.event = events[0]
        raise Fenced("Only the acceptance is wanted.")


async def _acceptance(agent: Agent[Any, Any], given: object, options: RunOptions) -> Event[Fact]:
    """Through library mode's own door. No model is asked before the first append."""
    journal, mute = _FirstEvent(), copy(agent)
    mute.instructions, mute.lifespan = (), None
    with suppress(Fenced):
        await run_here(mute, given, options | {"journal": journal})
    return journal.event


async def _observed(effects: Effects | None, deps: object) -> Counter[str]:
    found = effects(deps) if effects else ()
    listed = await found if isawaitable(found) else found
    return Counter(each if isinstance(each, str) else repr(each) for each in listed)


def _writes(trial: Trial) -> Counter[str]:
    writes = (each for each in trial.executions if each.tool.effect in ("write", "irreversible"))
    return Counter(f"{each.tool.name}({each.arguments})" for each in writes)


def _ending(state: RunState) -> str:
    if state.result is not None:
        return str(state.result.error.code) if state.result.error else "completed"
    assert state.released is not None
    return state.released.reason


def _beyond(these: list[str], those: list[str]) -> tuple[str, ...]:
    """Effects may hold an id or a time, so one that only differs counts if there are more."""
    counts, others = Counter(these), Counter(those)
    extra = counts - others
    if len(these) > len(those):
        return tuple(extra)
    return tuple(effect for effect in extra if counts[effect] > 1)
