"""One leader for each Postgres schema, and the helpers that its loops are made of."""

import asyncio
import logging

import asyncpg
import pytest

from tailrace import tasks
from tailrace.config import Settings
from tailrace.errors import ConfigError, Unavailable
from tailrace.postgres import lead, open_schema, reachable
from tailrace.tasks import background, until_available
from tests.support.waiting import eventually


async def test_one_replica_leads_and_a_deposed_one_can_write_nothing(postgres_url):
    terms = []

    async def work(db):
        terms.append(db)
        await asyncio.Event().wait()

    async def all_have_tried():
        asked = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        return await admin.fetchval(f"{asked} AND query LIKE 'SELECT pg_try%'") == 3

    admin = await asyncpg.connect(postgres_url)
    settings = Settings(postgres_url=postgres_url)
    async with background(*(lead(settings, "test", work) for _ in range(3))):
        await eventually(all_have_tried)
        [first] = await eventually(lambda: terms)
        await admin.execute("SELECT pg_terminate_backend($1)", first.get_server_pid())
        await eventually(lambda: len(terms) == 2)
        with pytest.raises(Unavailable), reachable():
            await first.execute("SELECT")
    await admin.close()


async def test_replicas_that_start_together_apply_each_migration_once(postgres_url):
    async def start():
        settings = Settings(postgres_url=postgres_url)
        async with open_schema(settings, "gateway", "tailrace_gateway") as pool:
            return await pool.fetch("SELECT * FROM migrations ORDER BY name")

    first, *others = await asyncio.gather(*(start() for _ in range(4)))
    assert first and others == [first] * 3


async def test_a_database_that_is_not_there_is_a_mistake_not_an_outage(postgres_server):
    settings = Settings(postgres_url=postgres_server.database_url("absent"))
    with pytest.raises(ConfigError, match="absent"):
        async with open_schema(settings, "gateway", "tailrace_gateway"):
            pass


async def test_a_background_loop_s_error_ends_the_body_and_comes_out_bare():
    async def fail():
        raise ConfigError("Broken.")

    with pytest.raises(ConfigError):
        async with background(fail()):
            await asyncio.Event().wait()


async def test_an_outage_is_one_line_in_the_log_however_many_wait(monkeypatch, caplog):
    async def wait():
        outcomes = iter([*[None] * 10, "back"])

        async def attempt():
            if outcome := next(outcomes):
                return outcome
            raise Unavailable("Away.")

        return await until_available(attempt)

    monkeypatch.setattr(tasks, "backoff", lambda *_, **__: 0)
    monkeypatch.setattr(tasks, "_waiting", tasks._OutageLog())
    with caplog.at_level(logging.WARNING):
        assert await asyncio.gather(*(wait() for _ in range(50))) == ["back"] * 50
    assert caplog.messages == ["Still waiting: Away."]
