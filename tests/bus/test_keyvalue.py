"""What every KeyValueStore must do, and the mirrored values that are kept in one."""

import asyncio
import secrets

import pytest

from tailrace.bus.control import stop_switches
from tailrace.bus.keyvalue import JetStreamKeyValue
from tailrace.inprocess import MemoryKeyValue
from tailrace.ports import Versioned
from tailrace.tasks import until_available
from tailrace_schemas import subjects
from tailrace_schemas.api import Switch
from tests.support.waiting import eventually


@pytest.fixture
def store(backend_bus):
    if backend_bus is None:
        return MemoryKeyValue()
    return JetStreamKeyValue(backend_bus, subjects.KEYS_BUCKET)


@pytest.fixture
def key():
    return f"acme-eu.{secrets.token_hex(8)}_A"


@pytest.mark.parametrize(
    "value", [b"", bytes(range(256)), b"x" * (512 << 10)], ids=["empty", "binary", "large"]
)
async def test_a_value_is_read_back_with_its_revision(store, key, value):
    assert await store.get(key) is None
    revision = await store.swap(key, value, 0)
    assert await store.get(key) == Versioned(value, revision)
    assert await store.get(f"{key}.below") is None


async def test_a_swap_needs_the_current_revision(store, key):
    assert await store.swap(key, b"early", 1) is None
    first = await store.swap(key, b"a", 0)
    await store.swap(f"{key}.other", b"", 0)
    second = await store.swap(key, b"a", first)
    assert second > first
    for revision in (0, first, second + 1000):
        assert await store.swap(key, b"b", revision) is None
    assert await store.get(key) == Versioned(b"a", second)


async def test_of_racing_swaps_exactly_one_wins(store, key):
    async def attempt(value):
        won = await until_available(lambda: store.swap(key, value, revision))
        return won and Versioned(value, won)

    revision = 0
    for _ in range(40):
        [winner] = filter(None, await asyncio.gather(*map(attempt, [b"a", b"b", b"c"])))
        assert await store.get(key) == winner
        revision = winner.revision


async def test_concurrent_changes_to_a_mirrored_list_all_reach_every_mirror(bus):
    async def add(switch):
        await stop_switches(bus).change(lambda on: on if switch in on else [*on, switch])

    switches = {Switch(agent=f"agent-{number}") for number in range(8)}
    async with stop_switches(bus).mirroring() as mirror:
        await asyncio.gather(*map(add, switches))
        await eventually(lambda: len(mirror.items) == len(switches))
        assert set(mirror.items) == switches
