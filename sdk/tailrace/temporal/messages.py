"""All that Temporal is given to store. None of it has a place for a run's content."""

from dataclasses import dataclass
from typing import Literal

from temporalio.exceptions import ApplicationError

from tailrace_schemas.stepping import Position


@dataclass(frozen=True)
class TaskRef:
    """A task, by the name of the worker's function that makes it and that function's argument."""

    task: str
    key: str = ""
    id: str | None = None
    """The same id is the same run. By default it is the same for all attempts at one activity."""


@dataclass(frozen=True)
class ApprovalSignal:
    approval: str
    decision: Literal["approve", "deny"] | None = None
    """Made with the worker's credential. None says that it has been decided at the gateway."""
    user: str | None = None
    """The person for whom the worker decides."""


@dataclass(frozen=True)
class Progress:
    position: Position | None
    """As the workflow last saw it."""
    refusal: str | None
    """The error's code, if the gateway refused the latest signal."""


def completed(ended: Position) -> Position:
    """Any other ending is a failure that no retry would change."""
    if ended.state == "completed":
        return ended
    message = f"{ended.run_id} ended with {ended.error_code}."
    raise ApplicationError(message, ended, type=ended.error_code, non_retryable=True)
