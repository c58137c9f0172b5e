"""Running an agent from a product's own workflow."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    ChildWorkflowError,
    WorkflowAlreadyStartedError,
)

from tailrace.temporal.activities import Activities
from tailrace.temporal.attempts import OPTIONS
from tailrace.temporal.messages import TaskRef
from tailrace.temporal.stepped import SteppedRun
from tailrace_schemas.stepping import Position

_TO_ITS_END = OPTIONS | workflow.ActivityConfig(
    cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
)


async def run_agent(
    task: str, key: str = "", *, id: str | None = None, stepped: bool = False
) -> Position:
    """Start the run that the worker's `task` makes of `key`, and await its end.

    A run that does not complete raises ApplicationError, whose `type` is the error's code.
    If this is cancelled so is the run, and the cancellation is raised once it has undone.
    """
    ref = TaskRef(task, key, id or str(workflow.uuid4()))
    work = asyncio.create_task(_stepped(ref) if stepped else _whole(ref))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        work.cancel()
        # At once, since an activity hears only at its next heartbeat, and never between attempts.
        found = await _cancel(ref)
        await asyncio.gather(work, return_exceptions=True)
        if found is None:  # It may have been started meanwhile.
            await _cancel(ref)
        raise
    except (ActivityError, ChildWorkflowError) as error:
        if isinstance(error.cause, ApplicationError):
            raise error.cause from None
        raise


async def _whole(ref: TaskRef) -> Position:
    return await workflow.execute_activity_method(Activities.run, ref, **_TO_ITS_END)


async def _stepped(ref: TaskRef) -> Position:
    run = await workflow.execute_activity_method(Activities.start_stepped, ref, **_TO_ITS_END)
    policy = workflow.ParentClosePolicy.REQUEST_CANCEL
    try:
        return await workflow.execute_child_workflow(
            SteppedRun.run, run, id=run, parent_close_policy=policy
        )
    except WorkflowAlreadyStartedError:  # The run is shared, and another call's child advances it.
        return await _whole(ref)


async def _cancel(ref: TaskRef) -> Position | None:
    return await workflow.execute_activity_method(Activities.cancel_task, ref, **OPTIONS)
