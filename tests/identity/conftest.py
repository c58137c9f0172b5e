import asyncio
from contextlib import asynccontextmanager

import asyncpg
import pytest

from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_server import PostgresServer
from tests.identity.kit import Holder
from tests.support.servers import OPERATOR_TOKEN, TOKENS


@pytest.fixture
def acme(stack):
    return Holder(stack, TOKENS["acme"])


@pytest.fixture
def globex(stack):
    return Holder(stack, TOKENS["globex"])


@pytest.fixture
def operator(stack):
    return Holder(stack, OPERATOR_TOKEN)


@pytest.fixture
async def db(postgres_url):
    connection = await asyncpg.connect(postgres_url, server_settings={"search_path": "gateway"})
    yield connection
    await connection.close()


@pytest.fixture
def own_postgres(tmp_path):
    """Ask for it before `stack`. `async with own_postgres.away():` stops it for a while."""

    @asynccontextmanager
    async def away():
        await asyncio.to_thread(server.stop)
        try:
            yield
        finally:
            await asyncio.to_thread(server.start)

    with PostgresServer(tmp_path, port=free_port(), password="password", durable=False) as server:
        server.away = away
        yield server
