"""HTTP: tasks and runs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response, StreamingResponse

from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import RequestError, TailraceError, Unavailable
from tailrace.postgres import reachable
from tailrace_gateway.intake_order import in_session_order
from tailrace_gateway.listing import RunFilter, list_runs
from tailrace_gateway.prompts import prompt_at
from tailrace_gateway.routing import Call, Route
from tailrace_gateway.watching import RunView, read_run
from tailrace_schemas.api import (
    Continuation,
    Fork,
    Prompt,
    Resolution,
    RunList,
    RunPending,
    Submitted,
    SubmittedBatch,
)
from tailrace_schemas.cloudevent import BATCH_CONTENT_TYPE, from_http
from tailrace_schemas.errors import Invalid
from tailrace_schemas.facts import RunResult
from tailrace_schemas.task import MAX_BATCH_BYTES, MAX_TASK_BYTES

MAX_WAIT_SECONDS = 60

_EVENT_STREAM = "text/event-stream"


class Waiting(Struct):
    wait: Annotated[float, Meta(ge=0, description="Seconds to wait; 60 at most are used.")] = 0


class Following(Struct):
    follow: Annotated[bool, Meta(description="False ends the stream at the latest event.")] = True


class Step(Struct, forbid_unknown_fields=True):
    step: Annotated[int, Meta(ge=1, description="Which of the model's turns.")]
    request: Annotated[int, Meta(ge=1, description="Of the step; else its last.")] | None = None


async def submit(call: Call) -> Submitted | SubmittedBatch:
    """Submit a task, as a CloudEvent in structured, binary or batch mode.

    The same source and id is the same run. If a task in a batch is refused the others may have
    been accepted, and the whole batch can safely be sent again.
    """
    is_batch = BATCH_CONTENT_TYPE in call.request.headers.get("content-type", "").lower()
    body = await call.raw_body(MAX_BATCH_BYTES if is_batch else MAX_TASK_BYTES)
    events = from_http(call.request.headers, body)
    accept, caller = call.gateway.intake.accept, call.caller
    if not isinstance(events, list):
        return Submitted(await accept(caller, events, len(body)))
    size = len(body) // max(1, len(events))
    accepting = in_session_order(events, lambda event: accept(caller, event, size))
    outcomes = await asyncio.gather(*accepting, return_exceptions=True)
    # What waiting cannot cure is reported first.
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, TailraceError | Invalid) and not isinstance(outcome, Unavailable):
            message = f"At index {index} of the batch: {outcome.info.message}"
            raise RequestError(message, code=outcome.info.code)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return SubmittedBatch([str(run) for run in outcomes])


async def runs(call: Call) -> RunList:
    """List runs, newest first."""
    with reachable():
        return await list_runs(call.gateway.pool, call.tenant, call.query)


async def run(call: Call) -> RunView:
    """A run's result, or its status if it has none yet."""
    wait = min(call.query.wait, MAX_WAIT_SECONDS)
    return await call.gateway.watcher.view(call.tenant, call.path("id"), wait)


async def events(call: Call) -> Response:
    """A run's events as server-sent events, from the start or from `Last-Event-ID`.

    The text of a task with `stream` comes among them, with no id.
    The stream ends after the result; a reader that already has the result gets 204.
    """
    watcher, tenant, run = call.gateway.watcher, call.tenant, call.path("id")
    last = await watcher.last_event(tenant, run)
    given = call.request.headers.get("last-event-id", "").strip() or "0"
    if not (given.isascii() and given.isdigit() and len(given) < 10 and int(given) <= last.ordinal):
        raise RequestError(
            f"Last-Event-ID is not the id of one of the run's events: {given[:40]!r}"
        )
    if int(given) == last.ordinal and isinstance(last.data, RunResult):
        return Response(status_code=204)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    if not call.query.follow or call.request.method == "HEAD":
        # Read first, and sent with its length, so that a part is never taken for the whole.
        so_far = await watcher.events_so_far(tenant, run, int(given))
        return Response(so_far, headers=headers, media_type=_EVENT_STREAM)

    async def frames() -> AsyncIterator[bytes]:
        # In an outage the stream just ends, and the reader resumes it.
        with suppress(Unavailable):
            async with aclosing(watcher.events(tenant, run, int(given))) as seen:
                async for frame in seen:
                    yield frame

    return StreamingResponse(frames(), headers=headers, media_type=_EVENT_STREAM)


async def prompt(call: Call) -> Prompt:
    """A request that a run made to its model, in no provider's format."""
    entries = await read_run(JetStreamJournal(call.gateway.bus), call.tenant, call.path("id"))
    return prompt_at(entries, call.query.step, call.query.request)


async def cancel(call: Call) -> RunView:
    """End a run now, and return its result. A write in flight is listed as unknown.

    If it has effects to undo, its status is returned, and the result follows when that is done.
    """
    return await call.gateway.control.cancel(call.tenant, call.path("id"), call.caller.name)


async def fail(call: Call) -> RunView:
    """End a run as failed, at once, undoing nothing."""
    return await call.gateway.control.fail(call.tenant, call.path("id"), call.caller.name)


async def move(call: Call) -> RunView:
    """Let a waiting run go on with the agent as it is now defined."""
    return await call.gateway.control.move(call.tenant, call.path("id"), call.caller.name)


async def resolve(call: Call) -> RunView:
    """Say whether a write with an unknown outcome happened, or fail the run."""
    control = call.gateway.control
    return await control.resolve(call.tenant, call.path("id"), call.body, call.caller.name)


async def continue_run(call: Call) -> Submitted:
    """Carry on a failed or cancelled run as a new one, which repeats none of its effects."""
    successors = call.gateway.successors
    return Submitted(await successors.continue_run(call.caller, call.path("id"), call.body))


async def fork(call: Call) -> Submitted:
    """Begin a run with another's past up to a step. That is not billed or done again."""
    return Submitted(await call.gateway.successors.fork(call.caller, call.path("id"), call.body))


_VIEW = RunResult, RunPending

ROUTES = [
    Route(
        "POST",
        "/v1/tasks",
        submit,
        (Submitted, SubmittedBatch),
        202,
        scope="runs:submit",
        users=True,
        audit="no",
    ),
    Route("GET", "/v1/runs", runs, RunList, query=RunFilter, scope="runs:read", users=True),
    Route("GET", "/v1/runs/{id}", run, _VIEW, query=Waiting, scope="runs:read", users=True),
    Route("GET", "/v1/runs/{id}/events", events, query=Following, scope="runs:read", users=True),
    # A scope of its own, as a prompt holds the model's reasoning, which no guard has seen.
    Route("GET", "/v1/runs/{id}/prompt", prompt, Prompt, query=Step, scope="runs:prompt"),
    Route(
        "POST",
        "/v1/runs/{id}/cancel",
        cancel,
        _VIEW,
        scope="runs:cancel",
        users=True,
        audit="urgent",
    ),
    Route("POST", "/v1/runs/{id}/fail", fail, RunResult, scope="runs:fail"),
    Route("POST", "/v1/runs/{id}/move", move, RunPending, scope="runs:move"),
    Route("POST", "/v1/runs/{id}/resolve", resolve, _VIEW, body=Resolution, scope="runs:resolve"),
    Route(
        "POST",
        "/v1/runs/{id}/continue",
        continue_run,
        Submitted,
        202,
        body=Continuation,
        scope="runs:continue",
        users=True,
    ),
    # Not for users, as it can replace the instructions.
    Route("POST", "/v1/runs/{id}/fork", fork, Submitted, 202, body=Fork, scope="runs:fork"),
]
