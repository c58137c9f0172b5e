"""One stack for each module. Its tests run in the module's event loop."""

import secrets
from contextlib import AsyncExitStack
from functools import reduce

import aiohttp
import asyncpg
import pytest
import pytest_asyncio

from tailrace.config import Settings
from tailrace_cli.dev.ports import free_port
from tests.console.shop import AGENTS, MARKUP, SETTINGS, furnish
from tests.memory import fake_embeddings
from tests.support.servers import OPERATOR_TOKEN, TOKENS, merged, new_nats_server
from tests.support.stack import Stack


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shop(postgres_server, tmp_path_factory):
    async with AsyncExitStack() as closing:
        patch = closing.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("EMBEDDING_KEY", fake_embeddings.KEY)
        nats_server = closing.enter_context(new_nats_server(tmp_path_factory.mktemp("nats")))
        provider = await closing.enter_async_context(fake_embeddings.FakeEmbeddings())
        database, admin = f"test_{secrets.token_hex(8)}", await asyncpg.connect(postgres_server.url)
        closing.push_async_callback(admin.close)
        await admin.execute(f"CREATE DATABASE {database}")
        closing.push_async_callback(admin.execute, f"DROP DATABASE {database} WITH (FORCE)")
        embeddings = {
            "api": "openai",
            "model": "fake-small",
            "base_url": provider.base_url,
            "api_key_env": "EMBEDDING_KEY",
            "price": fake_embeddings.PRICE,
        }
        values = {
            "nats_url": nats_server.url,
            "postgres_url": postgres_server.database_url(database),
            "operator_token": OPERATOR_TOKEN,
            "tenants": {tenant: {"token": token} for tenant, token in TOKENS.items()},
            "gateway": {"port": free_port()},
            "runner": {"drain": 0.2},
            "memory": {"embeddings": embeddings},
        }

        def settings(**overrides):
            return Settings.model_validate(reduce(merged, [values, SETTINGS, overrides]))

        session = await closing.enter_async_context(aiohttp.ClientSession())
        stack = Stack(settings, nats_server, patch, session, closing)
        closing.push_async_callback(stack.down)
        await stack.up(*AGENTS)
        await stack.start("memory")
        yield stack


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pages(shop):
    """Every page, with markup wherever a user's or a model's text can be."""
    return await furnish(shop, MARKUP, MARKUP)
