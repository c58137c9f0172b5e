from contextlib import suppress
from datetime import UTC, datetime
from fractions import Fraction
from functools import cache
from math import ceil

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.config import ModelConfig, Price
from tailrace.models import build_model
from tailrace.models.price_list import PriceList
from tailrace.models.pricing import Metered, Rates
from tailrace_schemas.conversation import Usage, UserMessage
from tests.models.asking import request

GATEWAY = "http://localhost/v1"
TIER_EDGES = st.sampled_from([128_000, 128_001, 200_000, 200_001, 272_000, 272_001])
DOLLARS = st.decimals(0, 1000, places=9)
MOMENTS = st.datetimes(
    datetime.fromisoformat("2025-01-01"),
    datetime.fromisoformat("2027-12-31"),
    timezones=st.just(UTC),
)
STANDARD = st.none()
MODES = st.sampled_from([None, None, {"service_tier": "priority"}, {"speed": "fast"}])


@cache
def listed(*vendors):
    found = []
    for provider in get_snapshot().providers:
        for info in provider.models if provider.id in vendors else ():
            with suppress(LookupError):
                found.append((provider.id, info.id, PriceList(info.id, GATEWAY, provider.id)))
    return found


@st.composite
def meterings(draw, modes=STANDARD):
    tokens = draw(st.integers(0, 1_000_000) | TIER_EDGES)
    read = draw(st.integers(0, tokens))
    written = draw(st.integers(0, tokens - read))
    usage = Usage(tokens, draw(st.integers(0, 100_000)), read, written)
    return Metered(usage, draw(st.integers(0, written)), draw(modes))


@settings(max_examples=25)
@given(meterings(MODES), MOMENTS)
def test_every_listed_price_equals_calc_price(metered, moment):
    usage = metered.usage
    theirs = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=metered.hour_writes,
    )
    models = listed("anthropic", "openai", "google", "deepseek", "perplexity")
    assert len(models) > 100
    for vendor, name, prices in models:
        expected = genai_prices.calc_price(
            theirs,
            name,
            provider_id=vendor,
            genai_request_timestamp=moment,
            price_context=metered.mode,
        )
        assert prices.at(moment).cost(metered) == ceil(expected.total_price * 10**9), name


@settings(max_examples=50)
@given(meterings(), MOMENTS, st.integers(0, 100_000))
def test_a_listed_bound_covers_the_cost(metered, moment, slack):
    usage = metered.usage
    for _, name, prices in listed("anthropic", "openai", "google", "deepseek", "perplexity"):
        tariff = prices.at(moment)
        bound = tariff.bound(usage.input_tokens + slack, usage.output_tokens)
        assert tariff.cost(metered) <= bound, name


@given(meterings(), DOLLARS, DOLLARS, st.none() | DOLLARS, st.none() | DOLLARS)
def test_a_configured_price_is_exact_and_bounded(metered, uncached, output, read, write):
    usage = metered.usage
    rates = Rates.of(Price(input=uncached, output=output, cache_read=read, cache_write=write))
    plain = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
    exact = (
        plain * Fraction(uncached)
        + usage.cache_read_tokens * Fraction(uncached if read is None else read)
        + usage.cache_write_tokens * Fraction(uncached if write is None else write)
        + usage.output_tokens * Fraction(output)
    )
    assert rates.cost(metered) == ceil(exact * 1000)
    assert rates.cost(metered) <= rates.bound(usage.input_tokens, usage.output_tokens)


@pytest.mark.parametrize("api", ["anthropic", "openai-chat", "openai-responses", "gemini"])
def test_a_calls_bound_allows_a_token_for_every_byte(api):
    price = Price(input="1", output="2", cache_write="4")
    config = ModelConfig(api=api, model="m", base_url=GATEWAY, price=price, max_output_tokens=100)
    model = build_model("smart", config)

    @given(st.lists(st.text(), min_size=1))
    def check(texts):
        size = sum(len(text.encode()) for text in texts if text.strip())
        bound = model.prepare(request(*map(UserMessage, texts))).bound
        assert bound >= (size + 1000) * 4000 + 100 * 2000

    check()


def test_the_address_chooses_whose_prices_apply():
    assert PriceList("deepseek-chat", "https://api.deepseek.com/v1", "openai").current()
    with pytest.raises(LookupError):
        PriceList("gpt-4o", "https://api.deepseek.com/v1", "openai")
