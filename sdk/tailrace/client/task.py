"""A task, from Python values to the CloudEvent that the gateway takes."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypedDict

import msgspec
from pydantic import BaseModel
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic_core import to_jsonable_python

from tailrace.agent import Agent
from tailrace.budget import Budget
from tailrace.errors import InvalidInput, RequestError, RunError
from tailrace.shapes import Misfit, Shape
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
    agent: Agent[Any, Any] | str, input: object, task_id: str, options: TaskOptions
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
    return RunBudget((amount if isinstance(amount, Budget) else Budget(amount)).usd)


def _encode_input(agent: Agent[Any, Any] | str, input: object) -> bytes:
    if isinstance(agent, Agent):
        return encode(_sendable(agent.input, input))
    if is_pydantic_dataclass(type(input)):  # msgspec would write it without asking.
        return encode(_by_its_own_type(input))
    return encode(input, _by_its_own_type)


def _by_its_own_type(value: object) -> object:
    kind: type = type(value)
    if issubclass(kind, BaseModel) or is_pydantic_dataclass(kind):
        return _sendable(_shape_of(kind), value)
    return _as_json(value)


@lru_cache(maxsize=256)
def _shape_of(kind: type) -> Shape[Any]:
    return Shape(kind, "The input")


def _sendable(shape: Shape[Any], input: object) -> object:
    try:
        return shape.sendable(input)
    except Misfit as misfit:
        raise InvalidInput(f"The input does not fit the agent: {misfit}") from None
    except Exception as error:
        raise RunError(f"The input's validator raised {type(error).__name__}.") from error


def _as_json(value: object) -> object:
    return to_jsonable_python(value, round_trip=True)


def encode(value: object, convert: Callable[[Any], object] = _as_json) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=convert)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"The request cannot be written as JSON: {error}") from error
