"""A product's own workflows."""

from datetime import timedelta

from temporalio import workflow

from tailrace.temporal import Position, TaskRef, run_agent


@workflow.defn
class Order:
    @workflow.run
    async def run(self, task: str, key: str, stepped: bool, id: str | None = None) -> Position:
        return await run_agent(task, key, id=id, stepped=stepped)


@workflow.defn
class Bare:
    """It calls the activity by its name, as a workflow in another language would."""

    @workflow.run
    async def run(self, ref: TaskRef) -> Position:
        return await workflow.execute_activity(
            "tailrace.run",
            ref,
            result_type=Position,
            start_to_close_timeout=timedelta(hours=1),
            heartbeat_timeout=timedelta(seconds=3),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
