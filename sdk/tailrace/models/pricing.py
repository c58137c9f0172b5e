"""What a call costs, in whole nanodollars, rounded up."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

from msgspec import Struct

from tailrace_schemas.conversation import Usage
from tailrace_schemas.money import to_nanos

if TYPE_CHECKING:
    from tailrace.config import Price

_MILLION = 10**6


class Metered(Struct, frozen=True):
    """All that a provider reported that bears on a call's price."""

    usage: Usage
    hour_writes: int = 0
    """Those of the cache writes that are kept for an hour."""
    mode: Mapping[str, str] | None = None
    """A service tier or speed other than the standard one."""


class Tariff(Protocol):
    def cost(self, metered: Metered) -> int: ...

    def bound(self, input_tokens: int, output_tokens: int) -> int:
        """The most that a call of at most so many tokens can cost, however it is cached."""


@dataclass(frozen=True, slots=True)
class Rates:
    """A flat tariff: nanodollars per million tokens."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    hour_write: int
    call: int = 0
    """Nanodollars per million calls."""

    @classmethod
    def of(cls, price: "Price", *, write_premium: bool = False) -> Self:
        write = to_nanos(price.cache_write or price.input)
        if write_premium and price.cache_write is None:
            write += -(-write // 4)
        read = to_nanos(price.cache_read or price.input)
        return cls(to_nanos(price.input), to_nanos(price.output), read, write, write)

    def cost(self, metered: Metered) -> int:
        usage, hour_writes = metered.usage, metered.hour_writes
        uncached = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
        return self._total(
            uncached * self.input
            + usage.cache_read_tokens * self.cache_read
            + (usage.cache_write_tokens - hour_writes) * self.cache_write
            + hour_writes * self.hour_write
            + usage.output_tokens * self.output
        )

    def bound(self, input_tokens: int, output_tokens: int) -> int:
        dearest = max(self.input, self.cache_read, self.cache_write, self.hour_write)
        return self._total(input_tokens * dearest + output_tokens * self.output)

    def _total(self, millionths: int) -> int:
        return -(-(millionths + self.call) // _MILLION)
