"""A task, from Python values to the CloudEvent that the gateway takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec

from tailrace.errors import InvalidInput, RequestError
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.task import MAX_TASK_BYTES, TASK_REQUESTED, RunBudget, Task

if TYPE_CHECKING:
    from tailrace.agent import Agent
    from tailrace.budget import Budget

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
    models: Sequence[str]
    """Aliases to ask for second opinions."""
    stream: bool
    """Publish the model's text as it is written."""
    stepped: bool
    """Wait to be advanced before each model or tool step."""
    untrusted: bool
    """An outsider wrote the input, so the taint rule holds from the start."""
    traceparent: str | None


def encode_task(
    agent: "Agent[Any, Any] | str", input: object, task_id: str, options: TaskOptions
) -> bytes:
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
            agent if isinstance(agent, str) else agent.name,
            msgspec.Raw(_encode_input(agent, input)),
            user=options.get("user"),
            session=options.get("session"),
            project=options.get("project"),
            context=options.get("context"),
            budget=run_budget(options.get("budget")),
            timeout=options.get("timeout"),
            stream=options.get("stream", False),
            stepped=options.get("stepped", False),
            untrusted=options.get("untrusted", False),
            models=tuple(options.get("models", ())),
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
    from tailrace.budget import Budget

    return RunBudget((amount if isinstance(amount, Budget) else Budget(amount)).usd)


def _encode_input(agent: "Agent[Any, Any] | str", input: object) -> bytes:
    if isinstance(agent, str) and not is_dataclass(input):
        return encode(input, _by_its_own_type)
    from tailrace.client.typed import input_for

    return encode(input_for(agent, input), _by_its_own_type)


def _by_its_own_type(value: object) -> object:
    from tailrace.client.typed import by_its_own_type

    return by_its_own_type(value)


def _as_json(value: object) -> object:
    from tailrace.client.typed import as_json

    return as_json(value)


def encode(value: object, convert: Callable[[Any], object] = _as_json) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=convert)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"The request cannot be written as JSON: {error}") from error
