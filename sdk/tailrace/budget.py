"""A run's ceiling, and the policy that enforces it where there is no ledger."""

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


def judge_run_ceiling(hold: Hold, ceiling: int) -> Grant:
    if hold.run_spent + hold.amount <= ceiling:
        return GRANTED
    return Grant(
        "refused",
        f"The next call could cost ${to_usd(hold.amount)}, and the run has spent "
        f"${to_usd(hold.run_spent)} of its ${to_usd(ceiling)} ceiling.",
    )


class RunCeiling:
    """The budget policy of library mode: each run's own ceiling, and nothing shared."""

    async def reserve(self, hold: Hold) -> Grant:
        return judge_run_ceiling(hold, hold.run_ceiling)

    def settle(self, charge: Charge) -> None:
        """Nothing to do: each hold says what its run has spent."""
