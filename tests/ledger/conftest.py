from functools import partial

import asyncpg
import pytest

from tailrace_ledger.server import running
from tests.ledger.books import Clock, Run


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def ledger(settings, bus, clock):
    async with running(settings, bus, clock) as ledger:
        yield ledger


@pytest.fixture
def new_run(bus, clock):
    return partial(Run, bus, clock)


@pytest.fixture
async def db(postgres_url):
    connection = await asyncpg.connect(postgres_url, server_settings={"search_path": "ledger"})
    yield connection
    await connection.close()
