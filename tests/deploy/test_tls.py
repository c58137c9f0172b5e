"""TLS to NATS, Postgres and Qdrant: used when asked for, and never with a stranger."""

import asyncio
import ssl

import pytest
from aiohttp import web
from qdrant_client.http.exceptions import ResponseHandlingException

from tailrace.bus import Bus, connect
from tailrace.config import MemoryConfig, Settings
from tailrace.config.tls import TlsFiles, tls_context
from tailrace.errors import ConfigError
from tailrace.postgres import open_schema
from tailrace_cli.dev.ports import LOOPBACK, free_port
from tailrace_memory.store_qdrant import client_for
from tests.deploy.certificates import issue, postgres_with_tls
from tests.support.servers import new_nats_server
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return issue(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return issue(tmp_path_factory.mktemp("theirs"))


@pytest.fixture
def secure_nats(tmp_path, ours):
    server = new_nats_server(tmp_path)
    server.config["tls"] = {f"{part}_file": file for part, file in ours.items()} | {"verify": True}
    with server:
        yield server


async def complains(attempt, caplog, words):
    """A service goes on trying, and says why."""
    trying = asyncio.create_task(attempt)
    await eventually(lambda: words in caplog.text or trying.done())
    assert not trying.done()
    trying.cancel()
    await asyncio.wait([trying])


async def test_nats_is_reached_with_a_client_certificate_also_after_a_restart(secure_nats, ours):
    async with connect(Settings(nats_url=secure_nats.url, tls={"nats": ours}), "test") as bus:
        secure_nats.stop()
        secure_nats.start()
        await eventually(lambda: bus.nc.stats["reconnects"] and bus.nc.is_connected)
        assert await bus.store("$KV.CONTROL.large", b"x" * 700_000) == 1


async def test_a_nats_of_another_authority_is_refused(secure_nats, ours, theirs, caplog):
    bus = Bus(Settings(nats_url=secure_nats.url, tls={"nats": ours | {"ca": theirs["ca"]}}), "test")
    await complains(bus.open(), caplog, "CERTIFICATE_VERIFY_FAILED")
    await bus.close()


async def test_a_nats_without_tls_is_refused_whatever_the_scheme(nats_server, caplog):
    bus = Bus(Settings(nats_url=nats_server.url, tls={"nats": {}}), "test")
    await complains(bus.open(), caplog, "secure connection")
    await bus.close()


async def test_postgres_is_reached_only_under_its_own_authority(tmp_path, ours, theirs, caplog):
    async def is_encrypted(server, ca):
        url = server.url.replace("disable", f"verify-full&sslrootcert={ca}")
        async with open_schema(Settings(postgres_url=url), "guardrail", "tailrace_guardrail") as db:
            return await db.fetchval("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")

    with postgres_with_tls(tmp_path, ours) as server:
        assert await is_encrypted(server, ours["ca"])
        await complains(is_encrypted(server, theirs["ca"]), caplog, "CERTIFICATE_VERIFY_FAILED")


async def test_qdrant_is_reached_only_under_its_own_authority(ours, theirs):
    async def collections(_):
        return web.json_response({"result": {"collections": []}, "status": "ok", "time": 0})

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ours["ca"])
    context.load_cert_chain(ours["cert"], ours["key"])
    context.verify_mode = ssl.CERT_REQUIRED
    app, port = web.Application(), free_port()
    app.router.add_get("/collections", collections)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, LOOPBACK, port, ssl_context=context).start()
    config = MemoryConfig(qdrant_url=f"https://{LOOPBACK}:{port}")
    trusting = client_for(config, TlsFiles(**ours))
    doubting = client_for(config, TlsFiles(**ours | {"ca": theirs["ca"]}))
    try:
        assert (await trusting.get_collections()).collections == []
        with pytest.raises(ResponseHandlingException, match="CERTIFICATE_VERIFY_FAILED"):
            await doubting.get_collections()
    finally:
        await asyncio.gather(trusting.close(), doubting.close())
        await runner.cleanup()


def test_mistakes_are_named(ours, theirs, tmp_path):
    with pytest.raises(ConfigError, match="absent"):
        tls_context(TlsFiles(ca=str(tmp_path / "absent")))
    with pytest.raises(ConfigError, match=theirs["key"]):
        tls_context(TlsFiles(cert=ours["cert"], key=theirs["key"]))
    with pytest.raises(ValueError, match="both cert and key"):
        TlsFiles(cert=ours["cert"])
    with pytest.raises(ConfigError, match="https"):
        client_for(MemoryConfig(qdrant_url=f"http://{LOOPBACK}"), TlsFiles())
