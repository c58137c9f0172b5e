"""The workflow that advances a stepped run. It decides nothing: each position says what is next."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError, WorkflowAlreadyStartedError

from tailrace.temporal.activities import Activities
from tailrace.temporal.attempts import OPTIONS
from tailrace.temporal.messages import ApprovalSignal, Progress, completed
from tailrace_schemas.approvals import run_of
from tailrace_schemas.stepping import Position

_RESTART_CHILD_SECONDS = 5


@workflow.defn(name="tailrace.SteppedRun")
class SteppedRun:
    """Its workflow id is the run's id. Any number may have driven the run before it."""

    @workflow.init
    def __init__(self, run: str) -> None:
        self._run = run
        self._position: Position | None = None
        self._refusal: str | None = None
        self._children: dict[str, workflow.ChildWorkflowHandle[SteppedRun, Position]] = {}
        self._has_news = False
        self._is_cancelled = False
        self._may_advance = True

    @workflow.run
    async def run(self, run: str) -> Position:
        driving = asyncio.create_task(self._drive())
        try:
            # Shielded, since a cancelled run is followed to the end of its undoing.
            ended = await asyncio.shield(driving)
        except asyncio.CancelledError:
            await self._cancel()
            ended = await driving or await self._drive()
            if ended and ended.state == "cancelled":
                raise
        if ended is None:
            workflow.continue_as_new(run)
        return completed(ended)

    @workflow.signal
    async def approval(self, signal: ApprovalSignal) -> None:
        """The gateway judges the decision, as it does any other."""
        self._refusal = None
        if run_of(signal.approval) != self._run:
            # Or whoever may signal one workflow could decide for every run of the tenant.
            self._refusal = "not_found"
            return
        try:
            if signal.decision is not None:
                await workflow.execute_activity_method(Activities.decide, signal, **OPTIONS)
        except ActivityError as error:
            cause = error.cause
            self._refusal = cause.type if isinstance(cause, ApplicationError) else "internal"
        else:
            self._has_news = True

    @workflow.query
    def progress(self) -> Progress:
        return Progress(self._position, self._refusal)

    async def _drive(self) -> Position | None:
        """The run's end; or None, if a new history is to go on from here."""
        at = await self._locate()
        while True:
            self._position = at
            if not workflow.all_handlers_finished():
                await workflow.wait_condition(workflow.all_handlers_finished)
            if at.has_ended:
                return at
            if workflow.info().is_continue_as_new_suggested() and not self._is_cancelled:
                return None
            if at.is_paused:
                at = await self._advance(at)
            elif at.state == "children":
                at = await self._await_children(at)
            elif at.state == "working":
                at = await self._locate()
            else:
                at = await self._await_person(at)

    def _locate(self) -> Awaitable[Position]:
        return workflow.execute_activity_method(Activities.locate, self._run, **OPTIONS)

    async def _advance(self, at: Position) -> Position:
        await workflow.wait_condition(lambda: self._may_advance)
        options = OPTIONS | workflow.ActivityConfig(summary=at.state)
        return await workflow.execute_activity_method(Activities.advance, at, **options)

    async def _await_person(self, at: Position) -> Position:
        """A decision may come by signal, or at the gateway, or never."""
        watching = workflow.start_activity_method(Activities.watch, at, **OPTIONS)
        await workflow.wait_condition(lambda: self._has_news or watching.done())
        self._has_news = False
        if watching.done():
            return watching.result()
        watching.add_done_callback(_ignore)
        watching.cancel()
        return await self._locate()

    async def _await_children(self, at: Position) -> Position:
        for child in at.children:
            with suppress(WorkflowAlreadyStartedError):  # By an earlier workflow of this run.
                self._children[child] = await workflow.start_child_workflow(
                    SteppedRun.run,
                    child,
                    id=child,
                    # Terminating a workflow leaves its run alone, and so its run's children.
                    parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                )
        # How a child ended reaches its parent through the journal.
        await asyncio.gather(*self._children.values(), return_exceptions=True)
        self._children.clear()
        now = await self._locate()
        if not set(now.children).isdisjoint(at.children):
            await workflow.sleep(_RESTART_CHILD_SECONDS)
            return await self._locate()
        return now

    async def _cancel(self) -> None:
        """The gateway cancels the whole tree, so its effects are undone in their order."""
        self._is_cancelled, self._may_advance = True, False
        await workflow.execute_activity_method(Activities.cancel, self._run, **OPTIONS)
        self._has_news = self._may_advance = True
        for child in self._children.values():
            child.cancel()


def _ignore(finished: "asyncio.Future[Position]") -> None:
    """Keep asyncio from logging that nobody read its exception."""
    if not finished.cancelled():
        finished.exception()
