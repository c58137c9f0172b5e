"""One budget for a whole eval. Each call's worst case is held against it before the call."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tailrace.budget import RunCeiling, judge_run_ceiling
from tailrace_schemas.money import to_nanos, to_usd
from tailrace_schemas.spending import Charge, Grant, Hold


class Purse:
    """Amounts are nanodollars."""

    def __init__(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self.spent = 0
        self.held = 0
        self.refusal = ""
        """Why the eval had to stop, once it has."""

    @contextmanager
    def account(self) -> Iterator["Account"]:
        account = Account(self)
        try:
            yield account
        finally:
            account.close()


class Account:
    """The budget policy of one run and its children: their own ceiling, and then the purse."""

    def __init__(self, purse: Purse) -> None:
        self._purse = purse
        self._own = RunCeiling()
        self._holds: dict[str, int] = {}
        self._waiting_since: float | None = None
        self.waited = 0.0
        """Seconds spent behind other runs' holds, which are not the agent's latency."""
        self.was_refused = False
        """By the purse, so whatever came of the run says nothing of the agent."""

    async def reserve(self, hold: Hold) -> Grant:
        purse = self._purse
        grant = judge_run_ceiling(hold, hold.run_ceiling)
        if grant.decision != "granted" or hold.id in self._holds:
            return grant
        if purse.spent + hold.amount > purse.ceiling:
            self.was_refused = True
            purse.refusal = purse.refusal or (
                f"The budget of ${to_usd(purse.ceiling)} ran out: the next call could cost "
                f"${to_usd(hold.amount)}, and ${to_usd(purse.spent)} was spent."
            )
            return Grant("refused", purse.refusal)
        if purse.spent + purse.held + hold.amount > purse.ceiling:
            self._waiting_since = self._waiting_since or time.monotonic()
            return Grant("wait")
        if self._waiting_since is not None:
            self.waited += time.monotonic() - self._waiting_since
            self._waiting_since = None
        grant = await self._own.reserve(hold)  # It never suspends, so the room is still there.
        if grant.decision == "granted":
            self._holds[hold.id] = hold.amount
            purse.held += hold.amount
        return grant

    def settle(self, charge: Charge) -> None:
        self._own.settle(charge)
        if charge.hold in self._holds:
            self._purse.held -= self._holds.pop(charge.hold)
            self._purse.spent += to_nanos(charge.usd)

    def close(self) -> None:
        """A hold that no charge ended counts in full, since nothing shows that it was not used."""
        unsettled = sum(self._holds.values())
        self._holds.clear()
        self._purse.held -= unsettled
        self._purse.spent += unsettled
