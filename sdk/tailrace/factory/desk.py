"""What all of the factory's tools share: the tracker, and what to do when it fails."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from tailrace import (
    ConfigError,
    RateLimited,
    RequestError,
    Tool,
    ToolFailed,
    ToolRetry,
    Unavailable,
)
from tailrace.egress import EgressDenied
from tailrace.factory.board import Board
from tailrace.factory.rules import Rules
from tailrace.factory.tracker import Context, Issue, Tracker

type _Effect = Literal["read", "idempotent", "irreversible"]

_RETRIES = 30
"""With the kit's backoff, more than an hour's worth."""
_MOST_RACES = 20


@dataclass(frozen=True, slots=True)
class Desk:
    tracker: Tracker
    rules: Rules

    async def wanted(self, ctx: Context, number: int) -> Issue | str:
        """The issue, or why no work is to be done on it."""
        issue = await self.tracker.issue(ctx, number, self.rules.label)
        if issue is None:
            return f"There is no issue {number}."
        if not issue.is_open:
            return f"Issue {number} is closed."
        if issue.labelling is None:
            return f"Issue {number} does not have the label."
        for person in dict.fromkeys(issue.vouched_by or [None]):
            if not (
                person and self.rules.names(person) and await self.tracker.may_write(ctx, person)
            ):
                return (
                    f"Issue {number} was labelled, or edited since, by someone who may not give "
                    "the factory work. Read it, and label it anew."
                )
        return issue

    async def board(self, ctx: Context) -> Board:
        return (await self._versioned(ctx))[1]

    async def change_board(self, ctx: Context, change: Callable[[Board], Board]) -> Board:
        """Until `change` leaves it as it is, so a lost race and a lost answer end the same way."""
        for _ in range(_MOST_RACES):
            version, board = await self._versioned(ctx)
            if (changed := change(board)) == board:
                return board
            text = changed.model_dump_json(exclude_defaults=True)
            await self.tracker.offer_board(ctx, version + 1, text)
        raise Unavailable("Other factories keep changing the board.")

    async def _versioned(self, ctx: Context) -> tuple[int, Board]:
        version, text = await self.tracker.board(ctx)
        return version, Board.model_validate_json(text or "{}")


def patient_tool[**P, R](
    function: Callable[P, Awaitable[R]],
    effect: _Effect,
    *,
    timeout: float = 300,
    retries: int = _RETRIES,
) -> Tool[P, Awaitable[R]]:
    """A tool that outlasts an outage, holding no worker meanwhile."""
    made = Tool(patiently(function, effect), effect=effect, timeout=timeout, retries=retries)
    if effect != "read":
        made.authorize(_chosen_by_code)
    return made


def patiently[**P, R](
    function: Callable[P, Awaitable[R]], effect: _Effect
) -> Callable[P, Awaitable[R]]:
    @functools.wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return await function(*args, **kwargs)
        except Unavailable as error:
            if effect != "read" and not isinstance(error, RateLimited):
                raise  # It may have happened, which the kit must be left to assume.
            raise ToolRetry(error.message, after=error.retry_after) from error
        except (RequestError, ConfigError, EgressDenied) as error:
            raise ToolFailed(error.message) from error

    return call


def _chosen_by_code() -> bool:
    """No model has these tools, and none chooses what they act on: its text is only quoted."""
    return True
