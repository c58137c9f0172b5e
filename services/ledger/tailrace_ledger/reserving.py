"""Judging holds. All that arrive while Postgres is busy share its next round trip."""

import asyncio
from collections.abc import Sequence
from datetime import date

import asyncpg

from tailrace.budget import GRANTED, judge_run_ceiling
from tailrace.errors import InvalidInput, TailraceError
from tailrace.ports import Clock
from tailrace.postgres import Pool, reachable
from tailrace.tasks import Spawned
from tailrace_ledger.budgets import describe
from tailrace_schemas.ledger import BudgetKey
from tailrace_schemas.money import to_nanos, to_usd
from tailrace_schemas.spending import Grant, Hold, Share

type _Payer = tuple[str, str, str, int | None]
"""A tenant, a scope and a name; and for a share, its ceiling."""
type _Answers = dict[str, Grant | TailraceError]

_BIGINT = 2**63 - 1


# Replicas share the reserving, but a lock in Postgres admits one batch at a time for each tenant.
class Reservations:
    def __init__(self, pool: Pool, clock: Clock) -> None:
        self._pool = pool
        self._clock = clock
        self._waiting: list[tuple[Sequence[Hold], asyncio.Future[_Answers]]] = []
        self._busy = False
        self._judging = Spawned()

    async def reserve(self, holds: Sequence[Hold]) -> list[Grant | TailraceError]:
        """Each answer is committed before it is returned."""
        judged: asyncio.Future[_Answers] = asyncio.get_running_loop().create_future()
        self._waiting.append((holds, judged))
        if not self._busy:
            self._busy = True
            self._judging.start(self._judge_waiting())
        answers = await judged
        return [answers.get(hold.id, GRANTED) for hold in holds]

    async def _judge_waiting(self) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting, []
                outcome: _Answers | Exception
                try:
                    outcome = await self._judge({h.id: h for holds, _ in batch for h in holds})
                except Exception as error:
                    outcome = error
                for _, judged in batch:
                    if judged.cancelled():
                        continue
                    if isinstance(outcome, Exception):
                        judged.set_exception(outcome)
                    else:
                        judged.set_result(outcome)
        finally:
            self._busy = False

    async def _judge(self, holds: dict[str, Hold]) -> _Answers:
        """The answers to those that are not granted."""
        answers: _Answers = {}
        places: dict[_Payer, int] = {}
        requests = []
        for hold in holds.values():
            if _is_storable(hold):
                requests.append(_request(hold, places))
            else:  # Postgres would refuse its neighbours with it.
                answers[hold.id] = InvalidInput(
                    f"Hold {hold.id!r} has a number out of range, a NUL or too long a name."
                )
        payers, now = list(places), self._clock.now()
        any_share = any(hold.shares for hold in holds.values())
        with reachable():
            obstacles = await self._pool.fetch(
                "SELECT * FROM reserve($1, $2, $3, $4)", requests, payers, any_share, now
            )
        for obstacle in obstacles:
            hold = holds[obstacle["hold"]]
            answers[hold.id] = _explain(hold, obstacle, payers, now.date())
        return answers


def _is_storable(hold: Hold) -> bool:
    text = f"{hold.id}{hold.tenant}{hold.user}{hold.agent}{hold.run}{hold.writer}"
    return (
        min(hold.amount, hold.run_spent) >= 0
        and 0 <= hold.run_ceiling < _BIGINT
        and 0 <= hold.after < _BIGINT
        and "\0" not in text
        and len(text) <= 1024
        and (not hold.shares or all(map(_is_storable_share, hold.shares)))
    )


def _is_storable_share(share: Share) -> bool:
    try:
        return (
            to_nanos(share.ceiling_usd) < _BIGINT and len(share.id) <= 256 and "\0" not in share.id
        )
    except ValueError:
        return False


def _request(hold: Hold, places: dict[_Payer, int]) -> tuple[object, ...]:
    """A `request` for Postgres. Payers are listed once for the batch, so each is read once."""
    tenant = hold.tenant
    payers = [
        places.setdefault((tenant, "tenant", "", None), len(places) + 1),
        places.setdefault((tenant, "agent", hold.agent, None), len(places) + 1),
    ]
    if hold.user:
        payers.append(places.setdefault((tenant, "user", hold.user, None), len(places) + 1))
    for share in hold.shares:
        payer = tenant, "share", share.id, to_nanos(share.ceiling_usd)
        payers.append(places.setdefault(payer, len(places) + 1))
    return (
        hold.id,
        tenant,
        hold.user,
        hold.agent,
        hold.run,
        hold.writer,
        hold.after,
        min(hold.amount, _BIGINT),  # Still above every ceiling.
        min(hold.run_spent + hold.amount, _BIGINT),
        hold.run_ceiling,
        payers,
        [share.id for share in hold.shares] if hold.shares else None,
    )


def _explain(hold: Hold, obstacle: asyncpg.Record, payers: list[_Payer], today: date) -> Grant:
    if obstacle["payer"] is None:
        return judge_run_ceiling(hold, obstacle["ceiling"])
    tenant, scope, name, _ = payers[obstacle["payer"] - 1]
    spent, ceiling = to_usd(int(obstacle["spent"])), to_usd(obstacle["ceiling"])
    if scope == "share":
        used = f"the runs below a parent have spent ${spent} of the ${ceiling} that it had left"
    else:
        payer = describe(BudgetKey(tenant, scope, name))
        period = f"the day {today}" if obstacle["per"] == "day" else f"the month {today:%Y-%m}"
        used = f"{payer} has spent ${spent} of its ${ceiling} budget for {period}"
    reason = f"The next call could cost ${to_usd(hold.amount)}, and {used}."
    if obstacle["decision"] == "wait":
        return Grant("wait", f"{reason} Calls in flight hold too much of the rest.")
    return Grant("refused", reason)
