"""A run's ceiling, and the policy that enforces it where there is no ledger."""

from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator

from tailrace.errors import ConfigError
from tailrace_schemas.money import to_nanos, to_usd
from tailrace_schemas.spending import Charge, Grant, Hold

DEFAULT_RUN_CEILING = "5.00"

GRANTED = Grant("granted")


def dollars(amount: object) -> str:
    """An amount as people write it ("0.50", 5, 0.5, a Decimal) in its one wire form."""
    if isinstance(amount, int | float | Decimal) and not isinstance(amount, bool):
        amount = format(Decimal(str(amount)), "f")
    return to_usd(to_nanos(str(amount).strip()))


Dollars = Annotated[str, BeforeValidator(dollars)]


@dataclass(frozen=True, slots=True, init=False)
class Budget:
    """The most that one run may cost."""

    usd: str

    def __init__(self, usd: str | int | float | Decimal) -> None:
        try:
            object.__setattr__(self, "usd", dollars(usd))
        except ValueError as error:
            raise ConfigError(f"Budget: {error}") from None


def run_ceiling(tasks_usd: str | None, agents: Budget | None) -> str:
    given = filter(None, [tasks_usd, agents.usd if agents else None])
    return min(given, key=to_nanos, default=DEFAULT_RUN_CEILING)


def judge_run_ceiling(hold: Hold, ceiling: int) -> Grant:
    if hold.run_spent + hold.amount <= ceiling:
        return GRANTED
    return Grant(
        "refused",
        f"The next call could cost ${to_usd(hold.amount)}, and the run has spent "
        f"${to_usd(hold.run_spent)} of its ${to_usd(ceiling)} ceiling.",
    )


class RunCeiling:
    """The budget policy of library mode, for one run and the children that share its ceiling."""

    def __init__(self) -> None:
        self._holds: dict[str, Hold] = {}
        self._spent: Counter[str] = Counter()
        self._held: Counter[str] = Counter()

    async def reserve(self, hold: Hold) -> Grant:
        grant = judge_run_ceiling(hold, hold.run_ceiling)
        if grant is not GRANTED or not hold.shares or hold.id in self._holds:
            return grant
        room = min(to_nanos(share.ceiling_usd) - self._spent[share.id] for share in hold.shares)
        if hold.amount > room:
            cost, left = to_usd(hold.amount), to_usd(max(0, room))
            return Grant("refused", f"The next call could cost ${cost}; a parent has ${left} left.")
        for share in hold.shares:
            if self._spent[share.id] + self._held[share.id] + hold.amount > to_nanos(
                share.ceiling_usd
            ):
                return Grant("wait")
        self._holds[hold.id] = hold
        self._held.update({share.id: hold.amount for share in hold.shares})
        return GRANTED

    def settle(self, charge: Charge) -> None:
        if hold := self._holds.pop(charge.hold, None):
            for share in hold.shares:
                self._held[share.id] -= hold.amount
                self._spent[share.id] += to_nanos(charge.usd)
