"""A task, from Python values to the CloudEvent that the gateway takes."""

import math
from decimal import Decimal
from typing import TypedDict

import msgspec
from pydantic_core import to_jsonable_python

from tailrace.budget import Budget
from tailrace.errors import InvalidInput, RequestError
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.task import MAX_TASK_BYTES, TASK_REQUESTED, RunBudget, Task

DEFAULT_SOURCE = "tailrace-client"

type Amount = Budget | str | int | float | Decimal


class TaskOptions(TypedDict, total=False):
    id: str | None
    """With `source`, names the task: sending it again gives the same run. Random by default."""
    source: str
    user: str | None
    session: str | None
    project: str | None
    context: object
    """Reaches the agent's code and the result, never a model."""
    budget: Amount | None
    """A ceiling for this run in US dollars, up to the agent's own."""
    timeout: float | None
    """Seconds until the run's deadline."""
    traceparent: str | None


def encode_task(agent: str, input: object, task_id: str, options: TaskOptions) -> bytes:
    if unknown := options.keys() - TaskOptions.__optional_keys__:
        raise TypeError(f"A task has no option named {', '.join(sorted(unknown))}")
    if math.isnan(options.get("timeout") or 0):  # JSON would turn it into no deadline at all.
        raise RequestError("timeout is not a number.")
    event = {
        "specversion": "1.0",
        "type": TASK_REQUESTED,
        "source": options.get("source", DEFAULT_SOURCE),
        "id": task_id,
        "data": Task(
            agent,
            input,
            user=options.get("user"),
            session=options.get("session"),
            project=options.get("project"),
            context=options.get("context"),
            budget=run_budget(options.get("budget")),
            timeout=options.get("timeout"),
        ),
    }
    if traceparent := options.get("traceparent"):
        event["traceparent"] = traceparent
    body = encode(event)
    # The gateway may hang up on such a body, which would look like an outage.
    if len(body) > MAX_TASK_BYTES:
        raise RequestError(
            f"The task is {len(body):,} bytes, and the limit is {MAX_TASK_BYTES:,}.",
            code=ErrorCode.TOO_LARGE,
        )
    return body


def run_budget(amount: Amount | None) -> RunBudget | None:
    if amount is None:
        return None
    return RunBudget((amount if isinstance(amount, Budget) else Budget(amount)).usd)


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=_as_json)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"The request cannot be written as JSON: {error}") from error


def _as_json(value: object) -> object:
    # By alias, because that is how the agent's own schema reads it back.
    return to_jsonable_python(value, by_alias=True, round_trip=True)
