"""Library mode: the same door, engine and driver as a deployment, in the caller's process."""

import asyncio
import functools
import os
import uuid
from typing import Any

import msgspec
import pydantic_core

from tailrace.agent import Agent, RunOptions
from tailrace.budget import RunCeiling
from tailrace.config import GuardConfig, Settings
from tailrace.config_loader import load_settings
from tailrace.door import acceptance
from tailrace.driver import Host, Hosted, claim, drive
from tailrace.engine.state import RunState
from tailrace.errors import InvalidInput, RequestError, RunCancelled, TailraceError
from tailrace.guards import DefaultGuardrail
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.outcome import Result
from tailrace.recorder import Recorder
from tailrace.residents import residents_here
from tailrace.shapes import Misfit
from tailrace.tasks import until_available
from tailrace_schemas import names
from tailrace_schemas.task import RunBudget, Task
from tailrace_schemas.trace import traceparent_for

DEFAULT_TENANT = "local"

_KEYS = MemoryKeyValue()
_CEILING = RunCeiling()


async def run_here[Input, Output](
    agent: Agent[Input, Output], given: Input, options: RunOptions
) -> Result[Output]:
    tenant, task = _task_from(agent, given, options)
    settings = options.get("settings") or _settings_in(os.getcwd())  # noqa: PTH109
    host = Host(
        options.get("guardrail") or _guardrail_for(settings.guards),
        options.get("budget_policy", _CEILING),
        options.get("keys", _KEYS),
        residents_here().gates,
        options.get("tracer"),
    )
    hosted = await _host(agent, options, settings)
    run = f"run_{uuid.uuid4().hex}"
    state = RunState(tenant, task.user or "", run, agent.name, traceparent_for(run, None))
    state.agent_version = agent.spec.version
    recorder = Recorder(options.get("journal") or MemoryJournal(), state)
    origin = {"task_id": run, "task_source": "library", "pool": ""}
    recorder.record(
        await until_available(
            lambda: acceptance(
                host.guardrail, tenant, task, agent.spec, now=recorder.clock.now(), **origin
            )
        )
    )
    claim(recorder, hosted, "library", wake=0, delivery=1)
    try:
        cause = await drive(host, hosted, recorder)
    except asyncio.CancelledError:
        if state.result is None:
            recorder.end(error=RunCancelled("The caller cancelled the run.").info)
        await recorder.commit()
        raise
    assert state.result is not None
    try:
        return Result.of(state.result, agent.output.parse)
    except TailraceError as error:
        raise error from cause


def _task_from(agent: Agent[Any, Any], given: object, options: RunOptions) -> tuple[str, Task]:
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"run() has no option {', '.join(sorted(unknown))}")
    tenant = options.get("tenant", DEFAULT_TENANT)
    if not names.TENANT.fullmatch(tenant):
        raise RequestError(f"tenant {tenant!r} is not lower-case letters, digits, - and _.")
    try:
        value = pydantic_core.to_jsonable_python(given, by_alias=True, round_trip=True)
        context = pydantic_core.to_jsonable_python(options.get("context"))
        msgspec.json.encode((value, context))
        agent.input.parse(value)
    except (Misfit, ValueError) as error:
        raise InvalidInput(f"The input does not fit agent {agent.name}: {error}") from None
    budget = options.get("budget")
    return tenant, Task(
        agent.name,
        value,
        options.get("user"),
        context=context,
        budget=None if budget is None else RunBudget(budget.usd),
        timeout=options.get("timeout"),
    )


async def _host(agent: Agent[Any, Any], options: RunOptions, settings: Settings) -> Hosted:
    residents = residents_here()
    chosen = options.get("model", agent.model)
    model = residents.model(chosen, settings)
    deps = options.get("deps")
    if "deps" not in options and agent.lifespan is not None:
        deps = await residents.entered(agent.lifespan)
    alias = chosen if isinstance(chosen, str) else model.name
    return Hosted(agent, alias, lambda _: model, deps)


@functools.cache
def _settings_in(folder: str) -> Settings:
    """Read once for each working folder, which decides the file that is found."""
    return load_settings()


@functools.cache
def _guardrail_for(config: GuardConfig) -> DefaultGuardrail:
    return DefaultGuardrail(config)
