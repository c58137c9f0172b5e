"""Taking a run, and running commands until it ends or has to wait."""

import asyncio
from datetime import datetime, timedelta

from tailrace.driver.answer import check_answer
from tailrace.driver.calling import run_calls
from tailrace.driver.delegation import ask_opinions, collect
from tailrace.driver.extraction import extract
from tailrace.driver.hearing import hears_more
from tailrace.driver.host import Host, Hosted
from tailrace.driver.learning import leave_episode
from tailrace.driver.opening import set_up
from tailrace.driver.recovery import recover
from tailrace.driver.shift import Ending, Shift
from tailrace.driver.turn import ask_model
from tailrace.driver.undoing import begin_undo
from tailrace.engine import decide as engine
from tailrace.engine.children import waiting
from tailrace.engine.compatibility import incompatibility
from tailrace.engine.state import CallState, RunState
from tailrace.errors import ConfigError, InvalidInput, OutcomeUnknown, RunError
from tailrace.ports import Fenced
from tailrace.recorder import Recorder
from tailrace.tasks import backoff
from tailrace.telemetry.place import in_call, in_run
from tailrace_schemas.facts import RunClaimed, RunIsolated, RunReleased

PARK_AFTER_SECONDS = 2.0
"""A longer wait gives up the runner's slot."""


def claim(
    recorder: Recorder,
    hosted: Hosted | None,
    runner: str,
    wake: int,
    delivery: int,
    restored_at: datetime | None = None,
) -> None:
    """Record the claim, and the end of whatever an earlier holder had in flight."""
    version, seconds = (hosted.version, hosted.step_seconds) if hosted else ("", 0.0)
    recorder.record(RunClaimed(runner, wake, delivery, version, seconds, restored_at))
    recorder.close_loose_ends()


async def drive(host: Host, hosted: Hosted | None, recorder: Recorder) -> Ending:
    """Advance a claimed run until it has a result or is released, and commit; or raise Fenced."""
    state = recorder.state
    with in_run(state.tenant, state.run, state.traceparent):
        return await _drive(host, hosted, recorder)


async def _drive(host: Host, hosted: Hosted | None, recorder: Recorder) -> Ending:
    ending = Ending()
    try:
        if hosted is None:
            _release_incompatible(recorder, "this runner has no agent of that name")
        elif problem := cannot_continue(hosted, recorder.state):
            _release_incompatible(recorder, problem)
        else:
            shift = Shift(host, hosted, recorder, ending)
            try:
                await _advance_to_deadline(shift)
            finally:
                await shift.claim.aclose()
        await recorder.commit()
    finally:
        recorder.abandon()
    return ending


def cannot_continue(hosted: Hosted, state: RunState) -> str | None:
    spec = hosted.agent.spec
    if state.needs_setup or state.undoing is not None:
        return None
    try:
        for alias in state.models:
            hosted.model(alias)
    except ConfigError:
        return f"the model alias {alias} is not usable"
    schema = None if state.accepted.as_text else spec.output_schema
    if state.accepted.learns_from is not None and (memory := hosted.agent.memory):
        schema = memory.learnt.schema
    return incompatibility(state.started, spec.tools, schema)


def _release_incompatible(recorder: Recorder, problem: str) -> None:
    """A runner of the old version may still be up, so the run is offered again, ever less often."""
    state = recorder.state
    pause = backoff(state.claims, first=0.25, cap=600, rng=recorder.rng)
    message = (
        f"The runner that was offered this run cannot continue it: {problem}. Start a runner of "
        f"the version it began on, or use `tailrace runs move {state.run}` or `runs fail`."
    )
    until = recorder.clock.now() + timedelta(seconds=pause)
    recorder.record(RunReleased("incompatible", until, message))


async def _advance_to_deadline(shift: Shift) -> None:
    recorder, deadline = shift.recorder, shift.state.deadline
    limit = asyncio.timeout((deadline - shift.now()).total_seconds() if deadline else None)
    try:
        async with limit:
            try:
                await _advance(shift)
            except RunError as error:
                await leave_episode(shift, error=error.info)
                raise
    except Fenced:
        raise
    except (RunError, InvalidInput) as error:
        recorder.fail(error.info)
        shift.ending.cause = error.__cause__
    except Exception as error:
        if shift.state.claim is None:
            return  # The deadline cut short the append that ends this claim; it is repeated.
        if limit.expired():
            recorder.fail(engine.DEADLINE_PASSED)
            return
        # A validator or a custom port raised. Trying again would only raise again.
        detail = await shift.explain(error, shift.context(0), shift.state.agent)
        recorder.fail(RunError(f"The run failed with {detail}").info)
        shift.ending.cause = error


async def _advance(shift: Shift) -> None:
    state = shift.state
    listens = state.accepted.listens
    while state.claim is not None:
        command = shift.host.decide(state, shift.now())
        if listens and await hears_more(shift, command):
            continue
        if engine.is_accused(state) and not isinstance(command, engine.Wait | engine.Fail):
            await _carry_out_isolated(shift, command)
        # A library run may be inside another run's tool, which has the floor for both.
        elif not (shift.host.can_park and isinstance(command, engine.RUNS_AGENT_CODE)):
            await _carry_out(shift, command)
        elif engine.is_suspect(state):
            await _carry_out_alone(shift, command)
        else:
            await _carry_out_among_others(shift, command)


async def _carry_out_among_others(shift: Shift, command: engine.Command) -> None:
    floor = shift.host.gates.floor
    await floor.join()
    try:
        await _carry_out(shift, command)
    finally:
        floor.leave()


async def _carry_out_isolated(shift: Shift, command: engine.Command) -> None:
    recorder = shift.recorder
    async with shift.host.gates.floor.alone():
        recorder.record(RunIsolated(True))
        await recorder.commit()
        await _carry_out(shift, command)
        if shift.state.claim is not None:
            recorder.record(RunIsolated(False))
        await recorder.commit()


async def _carry_out_alone(shift: Shift, command: engine.Command) -> None:
    # Runs that died together come back together; the one at fault must not always go first.
    await shift.pause(shift.state.crashes)
    async with shift.host.gates.solitary:
        await _carry_out_among_others(shift, command)
        # Until its outcome is stored a call looks in flight, and the next crash would be its fault.
        await shift.recorder.commit()


async def _carry_out(shift: Shift, command: engine.Command) -> None:
    match command:
        case engine.CheckAnswer(text):
            await check_answer(shift, text)
        case engine.Fail(error):
            await leave_episode(shift, error=error)
            shift.recorder.fail(error)
        case engine.Tell(finished):
            shift.finished(finished)
        case engine.AwaitChildren():
            shift.recorder.record(waiting(shift.state.live_children()))
        case _ if interruption := shift.host.interruption(shift.state):
            shift.recorder.record(interruption)
        case engine.AskModel():
            await ask_model(shift)
        case engine.RunCalls(calls):
            await run_calls(shift, calls)
        case engine.SetUp():
            await set_up(shift)
        case engine.Extract(call):
            await extract(shift, call)
        case engine.AskOpinions():
            await ask_opinions(shift)
        case engine.Collect(call):
            with in_call(shift.state.steps, call.index):
                await collect(shift, call)
        case engine.Undo(write):
            begin_undo(shift, write)
        case engine.Pause(before):
            shift.recorder.record(RunReleased(before, None, "Waiting to be advanced."))
        case engine.Wait(until):
            await _wait(shift, until, "Waiting to try again.")
        case engine.Recover(call):
            with in_call(shift.state.steps, call.index, call.undoes.key if call.undoes else None):
                await _recover_or_park(shift, call)


async def _recover_or_park(shift: Shift, call: CallState) -> None:
    try:
        look_again = await recover(shift, call)
    except OutcomeUnknown as unknown:
        if not shift.host.can_park:
            shift.ending.cause = unknown.__cause__
            await leave_episode(shift, error=unknown.info)
            shift.recorder.fail(unknown.info, given_up=call.index)
            return
        shift.recorder.record(RunReleased("outcome_unknown", None, unknown.message))
    else:
        if look_again is not None:
            await _wait(shift, look_again, f"Waiting out {call.call.name}'s deadline.")


async def _wait(shift: Shift, until: datetime, why: str) -> None:
    seconds = (until - shift.now()).total_seconds()
    if seconds > PARK_AFTER_SECONDS and shift.host.can_park:
        shift.recorder.record(RunReleased("timer", until, why))
    else:
        await asyncio.sleep(max(seconds, 0.001))
