"""The published prices of known models, from genai-prices, compiled to integer rates.

`calc_price` takes 50 to 90 µs, and a call needs two prices: its bound and its cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from math import ceil

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

from tailrace.models.pricing import Metered, Rates, Tariff
from tailrace_schemas.money import NANOS_PER_USD

type _Tiers = Sequence[tuple[int, Rates]]
"""Highest first. A tier's rates apply to every token of a call whose input passes its start."""


def context_window(model: str, url: str, vendor: str) -> int | None:
    try:
        return _find(model, url, vendor).context_window
    except LookupError:
        return None


def _find(model: str, url: str, vendor: str) -> ModelInfo:
    snapshot = get_snapshot()
    try:
        provider = snapshot.find_provider(None, None, url)
    except LookupError:  # A gateway of the user's own, in front of the API's vendor.
        provider = snapshot.find_provider(None, vendor, None)
    return snapshot.find_provider_model(model, provider, None, None)[1]


class PriceList:
    """One model's prices, which may change by date and by time of day."""

    def __init__(self, model: str, url: str, vendor: str) -> None:
        """Raise LookupError unless every call of the model can be priced."""
        self._info = _find(model, url, vendor)
        listed = self._info.prices
        periods = [listed] if isinstance(listed, ModelPrice) else [each.prices for each in listed]
        if not periods or not all(map(_is_complete, periods)):
            raise LookupError(model)
        self._tiers = {id(prices): _compile(prices) for prices in periods}

    def current(self) -> Tariff:
        return self.at(datetime.now(UTC))

    def at(self, moment: datetime) -> Tariff:
        return _ListedTariff(self._info, moment, self._tiers[id(self._info.get_prices(moment))])


@dataclass(frozen=True, slots=True)
class _ListedTariff:
    info: ModelInfo
    moment: datetime
    tiers: _Tiers

    def cost(self, metered: Metered) -> int:
        tiers = self.tiers
        if metered.mode:
            tiers = _compile(self.info.get_prices(self.moment, dict(metered.mode)))
        tokens = metered.usage.input_tokens
        return next(rates for start, rates in tiers if tokens > start).cost(metered)

    def bound(self, input_tokens: int, output_tokens: int) -> int:
        within_reach = (rates for start, rates in self.tiers if input_tokens > start)
        return max(rates.bound(input_tokens, output_tokens) for rates in within_reach)


def _is_complete(prices: ModelPrice) -> bool:
    """An empty entry is not a free model, and Usage does not count these kinds of output."""
    uncounted = prices.output_reasoning_mtok or prices.output_citation_mtok
    return bool(prices.input_mtok and prices.output_mtok and not uncounted)


def _compile(prices: ModelPrice) -> _Tiers:
    tiered = (price for price in vars(prices).values() if isinstance(price, TieredPrices))
    starts = {-1, *(tier.start for price in tiered for tier in price.tiers)}
    return [(start, _rates(prices, start)) for start in sorted(starts, reverse=True)]


def _rates(prices: ModelPrice, start: int) -> Rates:
    def rate(price: Decimal | TieredPrices | None, otherwise: int = 0) -> int:
        if isinstance(price, TieredPrices):
            passed = [tier.price for tier in price.tiers if tier.start <= start]
            price = passed[-1] if passed else price.base
        return otherwise if price is None else ceil(price * NANOS_PER_USD)

    uncached = rate(prices.input_mtok)
    write = rate(prices.cache_write_mtok, uncached)
    return Rates(
        input=uncached,
        output=rate(prices.output_mtok),
        cache_read=rate(prices.cache_read_mtok, uncached),
        cache_write=write,
        hour_write=rate(prices.cache_write_1h_mtok, write),
        call=rate(prices.requests_kcount) * 1000,
    )
