"""Library mode: the same door, engine and driver as a deployment, in the caller's process."""

import asyncio
import functools
import os
import secrets
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from typing import Any

import msgspec
import pydantic_core
from msgspec import structs

from tailrace import telemetry
from tailrace.agent import Agent, RunOptions, is_model
from tailrace.budget import Budget, RunCeiling
from tailrace.config import Settings
from tailrace.config_loader import load_settings
from tailrace.door import acceptance, deadline_after
from tailrace.driver import Host, Hosted
from tailrace.driver.tree import Tree
from tailrace.engine.decide import DEADLINE_PASSED
from tailrace.engine.state import RunState
from tailrace.errors import (
    ConfigError,
    GuardBlocked,
    InvalidInput,
    NotFound,
    RequestError,
    RunError,
    error_from,
)
from tailrace.guards import guardrail_for
from tailrace.hosting import hosting
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.library_sessions import turn_in_session
from tailrace.option_checks import scope_list
from tailrace.outcome import Result
from tailrace.ports import Tracer
from tailrace.recorder import Recorder
from tailrace.residents import residents_here
from tailrace.shapes import Misfit
from tailrace.streaming import Discard, Text, TextReader
from tailrace.tasks import until_available
from tailrace.telemetry.place import at_the_door
from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode, Invalid
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact
from tailrace_schemas.scopes import ANY
from tailrace_schemas.task import Task, task_from
from tailrace_schemas.trace import traceparent_for

DEFAULT_TENANT = "local"

_KEYS = MemoryKeyValue()


async def run_here[Input, Output](
    agent: Agent[Input, Output], given: Input, options: RunOptions, reader: "_Reader | None" = None
) -> Result[Output]:
    spec = agent.spec  # First, so that a type with no schema is not blamed on the input.
    tenant, task = _task_from(agent, given, options, stream=reader is not None)
    settings = options.get("settings") or settings_here()
    host = Host(
        options["guardrail"] if "guardrail" in options else guardrail_for(settings),
        options.get("budget_policy", RunCeiling()),
        options.get("keys", _KEYS),
        residents_here().gates,
        reader or options.get("tracer"),
        can_ask="approve" in options,
        memory=options.get("memory"),
    )
    if reader is not None:
        host.on_text = reader.read
    run = f"run_{secrets.token_hex(16)}"  # A UUID's fixed bits would bias trace samplers.
    traceparent = _traced(host, settings, run)
    state = RunState(tenant, task.user or "", run, agent.name, traceparent)
    state.agent_version = agent.spec_under(settings.pins).version
    journal = options.get("journal", MemoryJournal())
    recorder = Recorder(journal, state)

    now = recorder.clock.now()
    deadline = deadline_after(now, task.timeout, agent.timeout)
    origin = {"task_id": run, "task_source": "library", "pool": ""}
    async with AsyncExitStack() as turn:
        try:
            async with asyncio.timeout((deadline - now).total_seconds() if deadline else None):
                with at_the_door(tenant, run, traceparent):
                    accepted = await until_available(
                        lambda: acceptance(host.guardrail, tenant, task, spec, now=now, **origin)
                    )
                hosted = await _host(agent, options, settings)
                held = scope_list(options.get("scopes", (ANY,)), "run()")
                recorder.record(structs.replace(accepted, scopes=held))
                if task.session is not None:
                    recorder.record(await turn.enter_async_context(turn_in_session(state)))
        except TimeoutError:
            raise error_from(DEADLINE_PASSED) from None
        except GuardBlocked as refusal:
            raise error_from(refusal.info) from None  # As a Client would raise it.
        find = functools.partial(_host_child, agent, options, settings)
        ending = await Tree(host, journal, find, options.get("approve")).run(hosted, recorder)
    assert state.result is not None
    if state.result.error is not None:
        raise error_from(state.result.error, state.result) from ending.cause
    return Result.of(state.result, lambda _: ending.output)


def _traced(host: Host, settings: Settings, run: str) -> str:
    """The run's traceparent. If there is an exporter, the host is made to report to it."""
    if (tracing := telemetry.start()) is None:
        return traceparent_for(run, None)
    from tailrace.telemetry.inprocess import instrument

    traceparent = traceparent_for(run, tracing.surrounding())
    if tracing.samples(traceparent):
        instrument(host, settings, tracing.add)
    return traceparent


class _Reader:
    """Turns a run's events into text. Its queue has no bound, so a slow reader slows no run."""

    def __init__(self, tracer: Tracer | None) -> None:
        self.pieces: asyncio.Queue[Text | Discard | None] = asyncio.Queue()
        self._tracer = tracer
        self._text = TextReader()
        self._run = ""

    def record(self, event: Event[Fact]) -> None:
        self._run = self._run or event.run
        if event.run == self._run:
            self.read(event)
        if self._tracer is not None:
            self._tracer.record(event)

    def read(self, event: Event[Any]) -> None:
        for piece in self._text.read(event):
            self.pieces.put_nowait(piece)


async def stream_here[Input, Output](
    agent: Agent[Input, Output], given: Input, options: RunOptions
) -> AsyncGenerator[Text | Discard | Result[Output], None]:
    reader = _Reader(options.get("tracer"))
    running = asyncio.create_task(run_here(agent, given, options, reader))
    running.add_done_callback(lambda _: reader.pieces.put_nowait(None))
    try:
        while (piece := await reader.pieces.get()) is not None:
            yield piece
        yield running.result()
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


def _task_from(
    agent: Agent[Any, Any], given: object, options: RunOptions, *, stream: bool
) -> tuple[str, Task]:
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"run() has no option {', '.join(sorted(unknown))}")
    tenant, budget = options.get("tenant", DEFAULT_TENANT), options.get("budget")
    if not (isinstance(tenant, str) and names.TENANT.fullmatch(tenant)):
        raise RequestError(f"tenant {tenant!r} is not 1 to 48 lower-case letters, digits, - or _.")
    if not isinstance(budget, Budget | None):
        raise RequestError('budget is written like Budget(usd="0.50").')
    fields = {
        "agent": agent.name,
        "input": _valid_input(agent, given),
        "context": _as_json(options.get("context"), "context"),
        "budget": budget and budget.usd,
        "stream": stream,
        "untrusted": options.get("untrusted", False),
        "models": options.get("models", ()),
        **{name: options.get(name) for name in ("user", "session", "project", "timeout")},
    }
    try:
        return tenant, task_from(fields)
    except Invalid as invalid:
        raise error_from(invalid.info) from None


def _valid_input(agent: Agent[Any, Any], given: object) -> Any:
    try:
        value = agent.input.dump(agent.input.accept(given))
    except Misfit as misfit:
        raise InvalidInput(f"The input does not fit agent {agent.name}: {misfit}") from None
    except Exception as error:
        raise RunError(f"The input's validator raised {type(error).__name__}.") from error
    return _as_json(value, "input")


def _as_json(value: object, what: str) -> Any:
    try:
        return msgspec.json.decode(pydantic_core.to_json(value, inf_nan_mode="null"))
    except ValueError as error:
        raise InvalidInput(f"The {what} cannot be written as JSON: {error}") from None


async def _host(agent: Agent[Any, Any], options: RunOptions, settings: Settings) -> Hosted:
    if agent.memory is not None and "memory" not in options:
        raise ConfigError(
            f"The agent {agent.name} declares memory, so run() needs memory=. "
            "To try it with no server, pass memory=tailrace.testing.FakeMemory()."
        )
    residents = residents_here()
    chosen = options.get("model", agent.model)
    if not is_model(chosen):
        raise ConfigError("model is an alias from [models], or a Model.")
    hosted = hosting(agent, chosen, settings, residents)
    for alias in options.get("models", ()):
        hosted.model(alias)
    hosted.deps, hosted.input_is_valid = options.get("deps"), True
    if "deps" not in options and agent.lifespan is not None:
        try:
            hosted.deps = await residents.entered(agent.lifespan)
        except Exception as error:
            message = f"The lifespan of {agent.name} raised {type(error).__name__}."
            raise RunError(message) from error
    return hosted


async def _host_child(
    root: Agent[Any, Any], options: RunOptions, settings: Settings, name: str
) -> Hosted:
    """It has its own model, and the root's `deps` only if it has the same lifespan or none."""
    known = (each for agent in (root, *options.get("agents", ())) for each in agent.family())
    agent = next((each for each in known if each.name == name), None)
    if agent is None:
        message = f"There is no agent named {name!r} in this process. Pass it in agents=[...]."
        raise NotFound(message, code=ErrorCode.UNKNOWN_AGENT)
    own = options.copy()
    if agent is not root:
        own.pop("model", None)
    if agent.lifespan not in (None, root.lifespan):
        own.pop("deps", None)
    return await _host(agent, own, settings)


def settings_here() -> Settings:
    return _settings_in(os.getcwd())  # noqa: PTH109


@functools.cache
def _settings_in(folder: str) -> Settings:
    """Read once for each working folder, which decides the file that is found."""
    return load_settings()
