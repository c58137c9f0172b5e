"""What the factory needs of the place where issues and pull requests live."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from tailrace import ToolContext

type Context = ToolContext[Any]


@dataclass(frozen=True, slots=True)
class Issue:
    number: int
    title: str
    body: str
    is_open: bool
    labelling: str | None
    """Names the act that gave it the label; None while it has not got it."""
    vouched_by: Sequence[str | None] = ()
    """Who labelled it, and who has changed its text since. None is anyone but a known person."""


@dataclass(frozen=True, slots=True)
class Check:
    """One result of the tracker's CI."""

    name: str
    state: Literal["pending", "passed", "failed"]
    text: str = ""


@dataclass(frozen=True, slots=True)
class Review:
    """A person's latest word on a pull request, unless it has been dismissed."""

    id: str
    by: str
    commit: str | None
    approves: bool
    """Or else asks for changes."""
    text: str = ""


@dataclass(frozen=True, slots=True)
class Pull:
    state: Literal["open", "merged", "closed"]
    head: str
    base: str
    is_draft: bool = False
    checks: Sequence[Check] = ()
    """Of `head`."""
    reviews: Sequence[Review] = ()
    """By people who may write to the repository. No bot's."""
    is_mergeable: bool = True
    """False while a conflict, or a rule of the tracker's own, stands in the way."""


class Tracker(Protocol):
    """Every method may be repeated after a crash, and must then have no further effect.

    It raises Unavailable (or RateLimited) if it is worth repeating, and RequestError if not.
    """

    @property
    def repository(self) -> str:
        """What git clones."""

    @property
    def base(self) -> str:
        """The branch that work starts from, and is merged into."""

    async def token(self, ctx: Context) -> str:
        """For git."""

    def labelled(self, ctx: Context, label: str) -> AsyncIterator[int]:
        """The open issues with this label, the oldest first."""

    async def issue(self, ctx: Context, number: int, label: str) -> Issue | None: ...

    async def may_write(self, ctx: Context, person: str) -> bool: ...

    async def comment(self, ctx: Context, issue: int, markdown: str) -> None:
        """Once for each `ctx.idempotency_key`."""

    async def unlabel(self, ctx: Context, issue: int, label: str) -> None: ...

    async def close(self, ctx: Context, issue: int) -> None: ...

    async def propose(self, ctx: Context, branch: str, title: str, markdown: str) -> int:
        """Open the branch's pull request, or rewrite the open one's text. Returns its number."""

    async def pull(self, ctx: Context, number: int) -> Pull: ...

    def link(self, pull: int) -> str:
        """Where a person reads the pull request."""

    async def merge(self, ctx: Context, pull: int, commit: str, subject: str) -> None:
        """Only if `commit` is still its head. Raises Conflict if it cannot be merged just now."""

    async def board(self, ctx: Context) -> tuple[int, str]:
        """The latest version of the text that all factories share; `(0, "")` before the first."""

    async def offer_board(self, ctx: Context, version: int, text: str) -> None:
        """Store it as this version, atomically, unless there is one already."""
