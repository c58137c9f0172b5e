"""Taking an issue, and giving it back however the run ends."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

from pydantic import BaseModel

from tailrace import RequestError
from tailrace.factory.board import Board, Claim
from tailrace.factory.desk import Desk, patient_tool, patiently
from tailrace.factory.jobs import Outcome
from tailrace.factory.tracker import Context, Issue

_GRACE = timedelta(hours=1)
"""For clocks that differ, and for a run that has reached its deadline to release its claim."""


class Taken(BaseModel):
    claim: Claim | None = None
    why_not: str = ""


class Claims:
    def __init__(self, desk: Desk) -> None:
        self._desk, self._tracker, self._rules = desk, desk.tracker, desk.rules

        async def claim(ctx: Context, issue: int | None) -> Taken:
            return await self._take(ctx, issue)

        async def release(ctx: Context, claim: Claim, outcome: Outcome) -> None:
            await self._give_back(ctx, claim, outcome)

        async def abandon(ctx: Context, result: Taken) -> None:
            if result.claim:
                why = "The run failed or was cancelled: `tailrace runs show` says why."
                await self._give_back(ctx, result.claim, Outcome(ending="gave_up", why=why))

        self.claim = patient_tool(claim, "idempotent")
        self.release = patient_tool(release, "idempotent")
        undo = self.claim.undo(
            effect="idempotent", timeout=self.release.timeout, retries=self.release.retries
        )
        undo(patiently(abandon, "idempotent"))

    async def _take(self, ctx: Context, named: int | None) -> Taken:
        now, at_once = datetime.now(UTC), self._rules.at_once
        own = await ctx.standing_of(ctx.run_id)
        home = own.home if own else None
        board = (await self._without_orphans(ctx, home)).as_of(now)
        if claim := board.held_by(ctx.run_id):  # By an earlier try of this call.
            return Taken(claim=claim)
        if why := board.no_room(at_once) if named is None else board.refusal(named, None, at_once):
            return Taken(why_not=why)
        why = "No issue is ready."
        async for number in self._candidates(ctx, named):
            if board.account(number).claim:
                continue
            issue = await self._desk.wanted(ctx, number)
            if isinstance(issue, str):
                why = issue
                continue
            board = await self._contend(ctx, issue, now, home)
            if claim := board.held_by(ctx.run_id):
                return Taken(claim=claim)
            why = board.refusal(number, issue.labelling, at_once) or why
            if board.no_room(at_once):
                break
        return Taken(why_not=why)

    async def _without_orphans(self, ctx: Context, home: str | None) -> Board:
        """A run that an operator fails, or that is erased, gives nothing back itself."""
        board = await self._desk.board(ctx)
        for claim in board.claims():
            standing = await ctx.standing_of(claim.run) if claim.home == home else None
            if standing and standing.is_over:
                cost = Decimal(standing.cost_usd or claim.usd)
                release = partial(Board.released, claim=claim, cost=cost, answered=True)
                board = await self._desk.change_board(ctx, release)
        return board

    async def _candidates(self, ctx: Context, named: int | None) -> AsyncIterator[int]:
        if named is not None:
            yield named
        else:
            async for number in self._tracker.labelled(ctx, self._rules.label):
                yield number

    async def _contend(self, ctx: Context, issue: Issue, now: datetime, home: str | None) -> Board:
        rules, labelling = self._rules, issue.labelling or ""
        until = now + timedelta(seconds=rules.timeout) + _GRACE

        def take(board: Board) -> Board:
            board = board.as_of(now)
            if board.held_by(ctx.run_id) or board.refusal(issue.number, labelling, rules.at_once):
                return board
            budget = Decimal(rules.budget.usd)
            return board.claimed(issue.number, labelling, ctx.run_id, budget, until, home)

        return await self._desk.change_board(ctx, take)

    async def _give_back(self, ctx: Context, claim: Claim, outcome: Outcome) -> None:
        if claim.run != ctx.run_id:  # A fork has a copy of its origin's.
            return
        tracker, number, cost = self._tracker, claim.issue, Decimal(ctx.spent_usd)
        answered, merged = outcome.ending != "stopped", outcome.ending == "merged"
        board = await self._desk.change_board(
            ctx, lambda board: board.released(claim, cost, answered=answered, merged=merged)
        )
        spent = board.account(number).spent
        note = (
            f"{f'Merged #{outcome.pull}.' if merged else 'Work has stopped.'} {outcome.why}\n\n"
            f"Run `{claim.run}`. This issue has used ${spent:.2f} of its "
            f"${Decimal(self._rules.budget.usd):.2f}."
        )
        # An issue that has been locked, moved or deleted must not keep its claim, or fail a merge.
        with suppress(RequestError):
            if answered:
                await tracker.unlabel(ctx, number, self._rules.label)
            if merged:
                await tracker.close(ctx, number)
            await tracker.comment(ctx, number, note)
