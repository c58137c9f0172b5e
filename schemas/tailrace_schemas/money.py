"""Money: a decimal string of US dollars on the wire, an integer of nanodollars inside."""

import re
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

NANOS_PER_USD = 10**9

# Nine digits on each side keep every amount within a Postgres bigint.
_PATTERN = r"^[0-9]{1,9}(\.[0-9]{1,9})?$"
_AMOUNT = re.compile(_PATTERN)

Usd = Annotated[str, Meta(pattern=_PATTERN, description='US dollars, such as "0.50".')]


@lru_cache(maxsize=1024)  # A run reads its ceiling at every step, and each amount several times.
def to_nanos(usd: str) -> int:
    """Read an amount of dollars exactly, or raise ValueError."""
    if not _AMOUNT.fullmatch(usd):
        raise ValueError(
            f'{usd!r} is not an amount of dollars; write it like "0.50", with at most 9 decimals'
        )
    dollars, _, fraction = usd.partition(".")
    return int(dollars + fraction.ljust(9, "0"))


def to_usd(nanos: int) -> str:
    """Write an amount exactly, with at least two decimals."""
    dollars, fraction = divmod(nanos, NANOS_PER_USD)
    return f"{dollars}.{f'{fraction:09}'.rstrip('0'):0<2}"
