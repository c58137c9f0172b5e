"""The task that a product publishes."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from tailrace_schemas.money import Usd

TASK_REQUESTED = "tailrace.task.requested.v1"

MAX_TASK_BYTES = 1 << 20
MAX_TASK_DEPTH = 64
MAX_BATCH_TASKS = 1000

Label = Annotated[str, Meta(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


class RunBudget(Struct, frozen=True, forbid_unknown_fields=True):
    usd: Usd


class Task(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The data of a `tailrace.task.requested.v1` event."""

    agent: str
    input: Any
    user: Label | None = None
    session: Label | None = None
    project: Label | None = None
    context: Annotated[Any, Meta(description="Reaches code and the result, never a model.")] = None
    budget: Annotated[
        RunBudget | None, Meta(description="A ceiling for this run, up to the agent's own.")
    ] = None
    timeout: (
        Annotated[float, Meta(gt=0, le=1e8, description="Seconds until the run's deadline.")] | None
    ) = None
