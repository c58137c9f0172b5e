"""The activities. Each only asks the gateway, and can be repeated at any point."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, Unpack

from temporalio import activity
from temporalio.exceptions import ApplicationError

from tailrace.agent import Agent
from tailrace.client import Client
from tailrace.client.task import TaskOptions
from tailrace.errors import NotFound, RequestError, StillRunning
from tailrace.temporal.attempts import attempt, not_yet
from tailrace.temporal.messages import ApprovalSignal, TaskRef, completed
from tailrace_schemas import names
from tailrace_schemas.approvals import Decision
from tailrace_schemas.facts import RunResult
from tailrace_schemas.identity import Identity
from tailrace_schemas.stepping import Position

SOURCE = "temporal"

_WAIT_SECONDS = 20
"""After so long a step's activity gives up its slot, which the run that it waits for may need."""
_AT_ONCE = timedelta(milliseconds=50)


class Task:
    """What `Client.submit` takes. It is made in the worker, and Temporal never sees it."""

    def __init__(
        self, agent: Agent[Any, Any] | str, input: object, **options: Unpack[TaskOptions]
    ) -> None:
        if taken := options.keys() & {"id", "source", "stepped"}:
            raise RequestError(f"The workflow decides a task's {', '.join(sorted(taken))}.")
        self.agent, self.input, self.options = agent, input, options


type TaskMaker = Callable[[str], Awaitable[Task]]


class Activities:
    def __init__(self, client: Client, tasks: Mapping[str, TaskMaker]) -> None:
        self._client = client
        self._tasks = tasks

    @property
    def all(self) -> list[Callable[..., Any]]:
        starting = self.run, self.start_stepped
        stepping = self.advance, self.locate, self.watch, self.decide
        return [*starting, *stepping, self.cancel, self.cancel_task]

    @activity.defn(name="tailrace.run")
    async def run(self, ref: TaskRef) -> Position:
        """Start the task's run, unless it has been started, and await its end."""
        return completed(await attempt(self._run(ref)))

    @activity.defn(name="tailrace.start_stepped")
    async def start_stepped(self, ref: TaskRef) -> str:
        return await attempt(self._start(ref, stepped=True))

    @activity.defn(name="tailrace.advance")
    async def advance(self, paused: Position) -> Position:
        """Let the run take one step from there, and await its next position."""
        await attempt(self._client.advance(paused))
        return await self.locate(paused.run_id)

    @activity.defn(name="tailrace.locate")
    async def locate(self, run: str) -> Position:
        """Await a position at which the run has ended, or needs something."""
        found = await attempt(self._client.position(run, wait=_WAIT_SECONDS))
        if found.state == "working":
            raise not_yet(found, _AT_ONCE)
        return found

    @activity.defn(name="tailrace.watch")
    async def watch(self, parked: Position) -> Position:
        """Poll by failing: a retry that is yet to come holds no slot, and adds no history."""
        found = await attempt(self._client.position(parked.run_id))
        if found.ordinal == parked.ordinal:
            raise not_yet(found)
        return found

    @activity.defn(name="tailrace.decide")
    async def decide(self, signal: ApprovalSignal) -> None:
        assert signal.decision is not None
        decision = Decision(signal.decision, user=signal.user)
        await attempt(self._client.approvals.decide(signal.approval, decision))

    @activity.defn(name="tailrace.cancel")
    async def cancel(self, run: str) -> None:
        """It returns once no further step can begin. Undoing may go on."""
        await attempt(self._cancel(run))

    @activity.defn(name="tailrace.cancel_task")
    async def cancel_task(self, ref: TaskRef) -> Position | None:
        """Cancel the task's run and await its undoing. None if there is no such run."""
        return await attempt(self._cancel_task(ref))

    async def _run(self, ref: TaskRef) -> Position:
        try:
            return await self._ending(await self._start(ref, stepped=False))
        except asyncio.CancelledError:
            # After a timeout, a pause or the worker's shutdown, another attempt takes over.
            if (why := activity.cancellation_details()) and why.cancel_requested:
                await self._cancel_task(ref)
            raise

    async def _start(self, ref: TaskRef, *, stepped: bool) -> str:
        # What the task was made from may have changed or gone since.
        if run := await self._started(ref):
            return run
        if ref.task not in self._tasks:
            # It is retried, since a worker that is yet to be deployed may have it.
            message = f"This worker has no task of that name, only: {', '.join(self._tasks)}."
            raise ApplicationError(message, type="unknown_task")
        task = await self._tasks[ref.task](ref.key)
        options = task.options | TaskOptions(id=_task_id(ref), source=SOURCE, stepped=stepped)
        return await self._client.submit(task.agent, task.input, **options)

    async def _started(self, ref: TaskRef) -> str | None:
        """The run's id follows from the task's, so it is found even if its submission's answer
        was lost."""
        me = await self._client.request("GET", "/v1/whoami", Identity)
        run = names.run_id(me.tenant or "", SOURCE, _task_id(ref))
        try:
            return (await self._client.position(run)).run_id
        except NotFound:
            return None

    async def _cancel_task(self, ref: TaskRef) -> Position | None:
        if (run := await self._started(ref)) is None:
            return None
        await self._cancel(run)
        return await self._ending(run)

    async def _cancel(self, run: str) -> None:
        with suppress(StillRunning):
            await self._client.cancel(run, timeout=0)

    async def _ending(self, run: str) -> Position:
        while not isinstance(await self._client.status(run, wait=_WAIT_SECONDS), RunResult):
            pass
        return await self._client.position(run)


def _task_id(ref: TaskRef) -> str:
    if ref.id is not None:
        return ref.id
    info = activity.info()
    return names.digest(info.workflow_run_id or info.activity_run_id or "", info.activity_id)
