"""Starting and signalling a run's workflow, from outside Temporal."""

from typing import Literal

from temporalio.client import Client, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy

from tailrace.errors import NotFound, RequestError
from tailrace.temporal.messages import ApprovalSignal
from tailrace.temporal.stepped import SteppedRun
from tailrace_schemas import names
from tailrace_schemas.approvals import run_of
from tailrace_schemas.stepping import Position


async def start_workflow(
    temporal: Client, run_id: str, *, task_queue: str
) -> WorkflowHandle[SteppedRun, Position]:
    """Have a workflow advance a stepped run. If one already does, this is its handle."""
    if not names.RUN.fullmatch(run_id):
        raise NotFound(f"{run_id!r} is not a run's id, which is run_ and 32 hex digits.")
    return await temporal.start_workflow(
        SteppedRun.run,
        run_id,
        id=run_id,
        task_queue=task_queue,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )


async def signal_approval(
    temporal: Client,
    approval: str,
    decision: Literal["approve", "deny"] | None = None,
    *,
    user: str | None = None,
) -> None:
    """Signal the workflow whose run asked. With no decision, it looks for one at the gateway."""
    if (run := run_of(approval)) is None:
        raise NotFound(f"{approval!r} is not an approval's id, which begins with apr_.")
    if decision not in ("approve", "deny", None):  # The workflow would drop it without a word.
        raise RequestError("A signal's decision is approve, deny or None.")
    signal = ApprovalSignal(approval, decision, user)
    await temporal.get_workflow_handle(run).signal(SteppedRun.approval, signal)
