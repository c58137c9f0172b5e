"""A rolling upgrade: this release's replicas beside the next one's streams and tables."""

import asyncio
import re
import secrets
import shutil
from importlib import invalidate_caches
from importlib.resources import files

import asyncpg
import pytest

from tailrace import Agent
from tailrace.bus import connect
from tailrace.bus.streams import declare_consumer, declare_stream
from tailrace.bus.work import declare_pool
from tailrace.models.scripted import ScriptedModel
from tailrace.postgres import open_schema
from tailrace_cli.services import WITH_SCHEMAS
from tailrace_schemas import subjects
from tests.support.waiting import eventually

SERVING = ("gateway", "ledger", "guardrail")
OPERATOR = {"who": "operator", "headers": {"Tailrace-Tenant": "acme"}}
# But for `balances`: a function makes whole rows of it, so the script would replace that too.
WIDEN_EVERY_TABLE = """
DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables
    WHERE schemaname = current_schema() AND tablename <> 'balances' LOOP
        EXECUTE format('ALTER TABLE %I ADD COLUMN of_the_next_release text', name);
    END LOOP;
END $$;
"""
BREAKING = re.compile(
    r"\bDROP\s+(TABLE|COLUMN|FUNCTION|VIEW|TYPE)\b|\bRENAME\b|\bSET\s+NOT\s+NULL\b"
    r"|\bALTER\s+(COLUMN\s+)?\w+\s+(SET\s+DATA\s+)?TYPE\b|\bADD\s+COLUMN\b[^,;]*\bNOT\s+NULL\b",
    re.IGNORECASE,
)


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    """Starts a replica's Postgres pool, as a release that has one more script would."""
    monkeypatch.syspath_prepend(tmp_path)

    async def migrate(settings, service, script):
        package = tmp_path / f"next_{secrets.token_hex(4)}"
        shutil.copytree(files(f"tailrace_{service}") / "migrations", package / "migrations")
        (package / "__init__.py").touch()
        (package / "migrations/9999_next.sql").write_text(script)
        invalidate_caches()
        async with open_schema(settings, service, package.name):
            pass

    return migrate


async def use_everything(stack, name):
    async def ask(*request, **options):
        answer = await stack.http(*request, **options)
        if answer.status == 503:  # Once, if a transaction's prepared statement has gone stale.
            assert b"cached statement" in answer.body
            return await stack.ok(*request, **options)
        assert answer.status < 300, answer
        return answer.json

    runs = [await stack.submit("echo", user=name, session=name) for _ in range(3)]
    await ask("PUT", "/v1/budgets", {"scope": "user", "name": name, "usd": "5"}, **OPERATOR)
    await ask("PUT", "/v1/guard/policy", {"dry_run": name == "during"})
    await ask("POST", "/v1/keys", {"name": name, "scopes": ["runs:read"]})
    schedule = {"task": {"agent": "echo", "input": "Hi."}, "cron": "@yearly"}
    await ask("PUT", f"/v1/schedules/{name}", schedule)
    room = await ask("POST", "/v1/rooms", {"agents": ["echo"], "seats": {name: "owner"}})
    for path in "runs", "budgets", "usage", "keys", "schedules", "rooms", f"rooms/{room['id']}":
        await ask("GET", f"/v1/{path}")
    assert {(await stack.result(run))["status"] for run in runs} == {"completed"}


@pytest.mark.settings(tenants={"acme": {"budget": {"usd": "10"}}})
async def test_replicas_serve_through_a_migration_and_restart_after_it(stack, next_release):
    await stack.up(Agent("echo", model=ScriptedModel(lambda _: "Hello.")))
    await use_everything(stack, "before")  # So that their connections have prepared statements.

    async def migrate(service):
        await next_release(await stack.settings_of(service), service, WIDEN_EVERY_TABLE)

    migrating = asyncio.gather(*map(migrate, SERVING * 2))
    runs = [await stack.submit("echo")]
    while not migrating.done():
        runs.append(await stack.submit("echo"))
    await migrating
    assert {(await stack.result(run))["status"] for run in runs} == {"completed"}
    await use_everything(stack, "during")

    for service in SERVING:  # As a rollback would.
        await stack.stop(service)
        await stack.start(service)
    await use_everything(stack, "after")
    assert (await stack.ok("POST", "/v1/ledger/verify", who="operator"))["mismatches"] == []


async def test_a_migration_gives_way_to_the_queries_of_a_busy_table(settings, next_release):
    url = settings.postgres_url.get_secret_value()
    async with open_schema(settings, "guardrail", "tailrace_guardrail") as pool:
        reader = await asyncpg.connect(url)
        async with reader.transaction():
            await reader.execute("TABLE guardrail.policies")
            script = "ALTER TABLE policies ADD COLUMN newer text"
            migrating = asyncio.create_task(next_release(settings, "guardrail", script))
            waiting = "SELECT count(*) FROM pg_locks WHERE locktype = 'relation' AND NOT granted"
            await eventually(lambda: pool.fetchval(waiting))
            assert await pool.fetchval("SELECT count(*) FROM policies") == 0
            assert not migrating.done()
        await migrating
        await reader.close()
        assert await pool.fetch("SELECT newer FROM policies") == []


@pytest.mark.parametrize(
    "statement",
    [
        "DROP TABLE runs",
        "ALTER TABLE runs RENAME pool TO queue",
        "ALTER TABLE runs ALTER COLUMN pool TYPE int",
        "ALTER TABLE runs ADD COLUMN n int NOT NULL DEFAULT 0",
    ],
)
def test_what_would_break_an_older_replica_is_known(statement):
    assert BREAKING.search(statement)


@pytest.mark.parametrize("service", WITH_SCHEMAS)
def test_migrations_only_add(service):
    for script in (files(f"tailrace_{service}") / "migrations").iterdir():
        assert not BREAKING.search(re.sub("--.*", "", script.read_text())), script.name


async def test_an_older_gateway_leaves_a_newer_one_s_streams_as_they_are(bus, settings):
    stream, both = subjects.work_stream("default"), [subjects.work("default"), "newer.subject"]
    await declare_pool(bus, "default", ack_wait=6)
    await declare_stream(bus, stream, both, max_msg_size=12345)
    await declare_consumer(bus, stream, "default", description="newer")
    await bus.store("newer.subject", b"kept")

    async with connect(settings, "older") as older:
        await declare_pool(older, "default", ack_wait=7)

    info = await bus.api(f"STREAM.INFO.{stream}")
    assert (info["config"]["subjects"], info["config"]["max_msg_size"]) == (both, 12345)
    assert info["state"]["messages"] == 1
    consumer = (await bus.api(f"CONSUMER.INFO.{stream}.default"))["config"]
    assert (consumer["description"], consumer["ack_wait"]) == ("newer", 7 * 10**9)
