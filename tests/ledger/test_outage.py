import asyncio
import secrets

import pytest

from tailrace.bus.remote import RemoteBudget
from tailrace.errors import Unavailable
from tailrace.tasks import until_available
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_server import PostgresServer
from tests.ledger.books import decide, set_budget, totals


@pytest.fixture
def own_postgres(tmp_path):
    password = secrets.token_hex()
    with PostgresServer(tmp_path, port=free_port(), password=password, durable=False) as server:
        yield server


@pytest.fixture
def postgres_url(own_postgres):
    return own_postgres.url


async def test_nothing_is_granted_or_lost_while_postgres_is_away(
    ledger, own_postgres, bus, new_run
):
    remote, run = RemoteBudget(bus), new_run()
    await set_budget(ledger, "tenant", "3")
    charged, kept, later = run.hold("1"), run.hold("1"), run.hold("1.50")
    assert await decide(remote, charged) == await decide(remote, kept) == "granted"

    await asyncio.to_thread(own_postgres.stop)
    await run.charge(charged, "0.75")
    with pytest.raises(Unavailable, match="Postgres"):
        await remote.reserve(later)
    with pytest.raises(Unavailable, match="Postgres"):
        await totals(ledger)

    await asyncio.to_thread(own_postgres.start)
    assert await until_available(lambda: totals(ledger)) == ("0.75", "1.00")
    assert await until_available(lambda: decide(remote, later)) == "wait"
    assert (await ledger.verify()).mismatches == []
