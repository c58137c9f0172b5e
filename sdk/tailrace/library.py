"""Library mode: the same door, engine and driver as a deployment, in the caller's process."""

import asyncio
import functools
import os
import uuid
from typing import Any

import msgspec
import pydantic_core

from tailrace.agent import Agent, RunOptions, is_model
from tailrace.budget import Budget, RunCeiling
from tailrace.config import Settings
from tailrace.config_loader import load_settings
from tailrace.door import acceptance, deadline_after
from tailrace.driver import Host, Hosted, claim, drive
from tailrace.driver.conversation import unfenced
from tailrace.engine.decide import DEADLINE_PASSED
from tailrace.engine.state import RunState
from tailrace.errors import (
    ConfigError,
    GuardBlocked,
    InvalidInput,
    RequestError,
    RunCancelled,
    RunError,
    error_from,
)
from tailrace.guards import guardrail_for
from tailrace.inprocess import MemoryJournal, MemoryKeyValue
from tailrace.outcome import Result
from tailrace.recorder import Recorder
from tailrace.residents import residents_here
from tailrace.shapes import Misfit
from tailrace.tasks import until_available
from tailrace_schemas import names
from tailrace_schemas.errors import Invalid
from tailrace_schemas.task import Task, task_from
from tailrace_schemas.trace import traceparent_for

DEFAULT_TENANT = "local"

_KEYS = MemoryKeyValue()
_CEILING = RunCeiling()


async def run_here[Input, Output](
    agent: Agent[Input, Output], given: Input, options: RunOptions
) -> Result[Output]:
    spec = agent.spec  # First, so that a type with no schema is not blamed on the input.
    tenant, task = _task_from(agent, given, options)
    settings = options.get("settings") or _settings_in(os.getcwd())  # noqa: PTH109
    host = Host(
        options["guardrail"] if "guardrail" in options else guardrail_for(settings),
        options.get("budget_policy", _CEILING),
        options.get("keys", _KEYS),
        residents_here().gates,
        options.get("tracer"),
    )
    run = f"run_{uuid.uuid4().hex}"
    state = RunState(tenant, task.user or "", run, agent.name, traceparent_for(run, None))
    state.agent_version = spec.version
    recorder = Recorder(options.get("journal", MemoryJournal()), state)

    now = recorder.clock.now()
    deadline = deadline_after(now, task.timeout, agent.timeout)
    origin = {"task_id": run, "task_source": "library", "pool": ""}
    try:
        async with asyncio.timeout((deadline - now).total_seconds() if deadline else None):
            accepted = await until_available(
                lambda: acceptance(host.guardrail, tenant, task, spec, now=now, **origin)
            )
            hosted = await _host(agent, options, settings)
    except TimeoutError:
        raise error_from(DEADLINE_PASSED) from None
    except GuardBlocked as refusal:
        raise error_from(refusal.info) from None  # As a Client would raise it.
    recorder.record(accepted)
    claim(recorder, hosted, "library", wake=0, delivery=1)
    return await _finish(host, hosted, recorder)


async def _finish(host: Host, hosted: Hosted, recorder: Recorder) -> Result[Any]:
    state, shape = recorder.state, hosted.agent.output
    try:
        cause = await drive(host, hosted, recorder)
    except asyncio.CancelledError:
        if state.result is None:
            recorder.end(error=RunCancelled("The caller cancelled the run.").info)
        await recorder.commit()
        raise
    assert state.result is not None
    if state.result.error is not None:
        raise error_from(state.result.error, state.result) from cause
    # From the model's own words: the recorded output has been through the validators already.
    answer = state.answer or ""
    output = answer if shape.is_text else shape.parse_json(unfenced(answer))
    return Result.of(state.result, lambda _: output)


def _task_from(agent: Agent[Any, Any], given: object, options: RunOptions) -> tuple[str, Task]:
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
    residents = residents_here()
    chosen = options.get("model", agent.model)
    if not is_model(chosen):
        raise ConfigError("model is an alias from [models], or a Model.")
    model = residents.model(chosen, settings)
    deps = options.get("deps")
    if "deps" not in options and agent.lifespan is not None:
        try:
            deps = await residents.entered(agent.lifespan)
        except Exception as error:
            message = f"The lifespan of {agent.name} raised {type(error).__name__}."
            raise RunError(message) from error
    alias = chosen if isinstance(chosen, str) else model.name
    return Hosted(agent, alias, lambda _: model, deps, input_is_valid=True)


@functools.cache
def _settings_in(folder: str) -> Settings:
    """Read once for each working folder, which decides the file that is found."""
    return load_settings()
