"""Asking people: how long a run waits for one, and the tool with which a model asks."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from tailrace.errors import ConfigError
from tailrace.option_checks import is_seconds
from tailrace.tools import Tool
from tailrace_schemas.approvals import Approval, Decision
from tailrace_schemas.identity import SCOPE

type Verdict = bool | str | Decision
"""True approves, False denies, and text answers a question."""

type Approver = Callable[[Approval], Verdict | Awaitable[Verdict]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Waiting:
    """What happens while nobody decides. Each is in seconds from the request."""

    remind: float | None = None
    escalate: float | None = None
    escalate_to: str | None = None
    """A scope whose holders may decide too, once it is escalated."""
    close: float = 7 * 86_400

    def __post_init__(self) -> None:
        notices = [each for each in (self.remind, self.escalate) if each is not None]
        if not all(map(is_seconds, [*notices, self.close])):
            raise ConfigError("Waiting: remind, escalate and close are numbers of seconds above 0.")
        if any(notice >= self.close for notice in notices):
            raise ConfigError("Waiting: remind and escalate come before close.")
        if self.escalate_to is not None and not (
            self.escalate and SCOPE.fullmatch(self.escalate_to)
        ):
            raise ConfigError('Waiting: escalate_to is a scope, like "finance", with escalate=.')


DEFAULT_WAITING = Waiting()


def ask_person(
    description: str = "Ask the person a question that only they can answer, and wait for it.",
    *,
    name: str = "ask_person",
) -> Tool[..., None]:
    """A tool that parks the run until its user, or an approver, answers."""

    def ask(
        question: Annotated[str, Field(min_length=1, max_length=10_000)],
        options: Annotated[
            tuple[str, ...], Field(max_length=50, description="If given, the answer is one.")
        ] = (),
    ) -> None:
        raise ConfigError("Only a run can ask a person.")

    ask.__doc__ = description
    asking = Tool(ask, effect="read", name=name, trusted=True)
    asking.is_question = True
    return asking
