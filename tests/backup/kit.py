"""A second, empty NATS and Postgres, and a stack on them."""

import secrets
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
import asyncpg

from tailrace_cli.backup.manifest import verified
from tailrace_cli.backup.restoring import put_back
from tests.memory import fake_embeddings
from tests.support.servers import new_nats_server
from tests.support.stack import Stack


@asynccontextmanager
async def empty_stack(make_settings, postgres_server, folder, monkeypatch):
    name = f"test_{secrets.token_hex(8)}"
    async with AsyncExitStack() as closing:
        admin = await asyncpg.connect(postgres_server.url)
        closing.push_async_callback(admin.close)
        await admin.execute(f"CREATE DATABASE {name}")
        closing.push_async_callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
        server = closing.enter_context(new_nats_server(folder))
        urls = {"nats_url": server.url, "postgres_url": postgres_server.database_url(name)}
        session = await closing.enter_async_context(aiohttp.ClientSession())
        settings = partial(make_settings, **urls, runner={"drain": 0.2})
        stack = Stack(settings, server, monkeypatch, session, closing)
        closing.push_async_callback(stack.down)
        yield stack


async def restore(stack, folder, **options):
    """As the database's owner, once the roles are there."""
    await stack.settings_of("gateway")
    return await put_back(stack.settings, verified(folder), folder, **options)


async def resume(stack):
    await stack.ok("DELETE", "/v1/switches", who="operator")


async def ledger_agrees(stack):
    verdict = await stack.ok("POST", "/v1/ledger/verify", who="operator")
    assert verdict["ok"], verdict
    return verdict


@asynccontextmanager
async def embedding(monkeypatch):
    """The `memory` setting for a stand-in provider."""
    monkeypatch.setenv("EMBEDDING_KEY", fake_embeddings.KEY)
    async with fake_embeddings.FakeEmbeddings() as fake:
        yield {
            "embeddings": {
                "api": "openai",
                "model": "fake-small",
                "base_url": fake.base_url,
                "api_key_env": "EMBEDDING_KEY",
                "price": fake_embeddings.PRICE,
            }
        }
