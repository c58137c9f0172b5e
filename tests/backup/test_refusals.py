"""A restore that cannot be whole changes nothing."""

import asyncio
import json
import shutil
import stat

import asyncpg
import pytest
from msgspec import structs

from tailrace import Agent
from tailrace.errors import ConfigError, Conflict, RequestError, TailraceError, Unavailable
from tailrace.models.scripted import ScriptedModel
from tailrace_cli.backup import restoring, streams
from tailrace_cli.backup.archive import flaw_in
from tailrace_cli.backup.manifest import MANIFEST, verified, write_manifest
from tailrace_cli.backup.saving import back_up, stores
from tests.backup.kit import restore

ECHO = Agent("echo", model=ScriptedModel(["Hello."]))


@pytest.fixture
async def made(stack, folder):
    await stack.up(ECHO)
    await stack.result(await stack.submit("echo"))
    manifest = await back_up(stack.settings, folder)
    await stack.down()
    return manifest


async def is_empty(stack):
    async with stores(stack.settings) as (bus, schemas):
        tables = "SELECT count(*) FROM pg_tables WHERE schemaname = ANY ($1)"
        has_tables = await schemas["gateway"].fetchval(tables, list(schemas))
        return not has_tables and not await streams.stream_configs(bus)


async def test_a_backup_that_does_not_fit_is_refused_with_the_cause(made, second, folder, tmp_path):
    def rewritten(**changes):
        def rewrite(copy):
            (copy / MANIFEST).unlink()
            write_manifest(copy, structs.replace(made, **changes))

        return rewrite

    def edited(name, edit):
        return lambda copy: (copy / name).write_bytes(edit((copy / name).read_bytes()))

    journal, first = "stream.JOURNAL_1.s2", made.schemas[0]
    newer = structs.replace(first, migrations=[*first.migrations, "9999_later.sql"])
    clustered = structs.replace(made.streams[0], config={"num_replicas": 3})
    damages = {
        "is not a folder": shutil.rmtree,
        "partial: it has no manifest.json": lambda copy: (copy / MANIFEST).unlink(),
        f"partial: it has no {journal}": lambda copy: (copy / journal).unlink(),
        f"damaged: {journal} has changed": edited(journal, lambda data: data[:-1]),
        "damaged: table.ledger.entries.gz": edited("table.ledger.entries.gz", lambda _: b""),
        "damaged: manifest.json: Input data was truncated": edited(MANIFEST, lambda t: t[:200]),
        "damaged: manifest.json: it has changed": edited(
            MANIFEST, lambda text: text.replace(b'"partitions": 4', b'"partitions": 2')
        ),
        "damaged: manifest.json: Expected `str` matching": rewritten(
            schemas=[structs.replace(first, name="../x")]
        ),
        "has format 2.*Tailrace 9.0.0 or later": rewritten(format=2, release="9.0.0"),
        "newer release.*9999_later.sql": rewritten(schemas=[newer]),
        "storage.partitions is 4.*has 8": rewritten(partitions=8),
        "storage.replicas is 1.*have 3": rewritten(streams=[clustered]),
        "from nats-server 9.9": rewritten(nats_version=(9, 9)),
    }
    for number, (cause, damage) in enumerate(damages.items()):
        damage(copy := shutil.copytree(folder, tmp_path / str(number)))
        with pytest.raises(TailraceError, match=cause):
            await restore(second, copy)
    assert await is_empty(second)
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o600}


async def test_a_target_that_is_not_empty_is_refused(made, stack, second, folder):
    with pytest.raises(Conflict, match=r"NATS has \d+ streams"):
        await restore(stack, folder)
    await second.settings_of("gateway")
    url = second.settings.postgres_url.get_secret_value()
    db = await asyncpg.connect(url, server_settings={"application_name": "tailrace-ledger"})
    with pytest.raises(Conflict, match="the ledger service is connected"):
        await restore(second, folder)
    await db.execute("CREATE TABLE gateway.notes (text text)")
    await db.close()
    with pytest.raises(Conflict, match=r"Postgres has the table gateway\.notes"):
        await restore(second, folder)


async def test_a_failed_restore_is_taken_back_and_a_killed_one_keeps_gateways_out(
    made, second, folder, monkeypatch
):
    async def away(*_):
        raise Unavailable("Gone.")

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="Gone"):
        patch.setattr(restoring, "reopen", away)
        await restore(second, folder)
    assert await is_empty(second)

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="Gone"):
        patch.setattr(restoring, "finish_restore", away)
        await restore(second, folder)
    with pytest.RaisesGroup(
        pytest.RaisesExc(ConfigError, match="did not finish"),
        flatten_subgroups=True,
        allow_unwrapped=True,
    ):
        await second.start("gateway")
        await asyncio.wait([second._running["gateway"][0]], timeout=30)
        await second.stop("gateway")


async def test_a_failed_backup_leaves_nothing_and_none_is_overwritten(
    made, stack, second, folder, tmp_path, monkeypatch
):
    with pytest.raises(Conflict, match="exists"):
        await back_up(stack.settings, folder)
    assert verified(folder) == made
    with pytest.raises(RequestError, match="Cannot make"):
        await back_up(stack.settings, folder / MANIFEST / "below")
    with pytest.raises(Conflict, match="nothing to back up"):
        await back_up(second.settings, tmp_path / "other")
    assert not (tmp_path / "other").exists()


async def test_a_snapshot_that_the_server_could_not_finish_is_no_backup(
    bus, nats_server, tmp_path, monkeypatch
):
    for number in range(3):
        await bus.store(f"chunk.PAYLOADS.p.{number}", json.dumps(list(range(50_000))).encode())
    whole = tmp_path / (await streams.save_stream(bus, "OBJ_PAYLOADS", {}, tmp_path)).file
    data = whole.read_bytes()
    assert flaw_in(whole, {"Status": "204"}) is None
    assert flaw_in(whole, {"Status": "408", "Description": "No Interest"}) == "No Interest"
    for damaged in (data[:-7], data[:10], data[:5000] + data[9000:]):
        whole.write_bytes(damaged)
        assert flaw_in(whole, {})

    if nats_server.version < (2, 10):  # Later ones would read these from their cache.
        for block in nats_server.folder.rglob("OBJ_PAYLOADS/msgs/*.blk"):
            block.unlink()
        monkeypatch.setattr(streams, "_MOST_TRIES", 2)
        with pytest.raises(Unavailable, match=r"not whole.*Could not read message block"):
            await streams.save_stream(bus, "OBJ_PAYLOADS", {}, tmp_path)
