"""Fixtures for real NATS and Postgres servers, and settings that point at them."""

import hashlib
import hmac
import secrets
from base64 import b64encode

import asyncpg
import pytest

from tailrace.config import Settings
from tailrace.postgres import open_schema
from tailrace_cli.dev.nats_config import services_with, users
from tailrace_cli.dev.nats_server import NatsServer
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_roles import create_roles, url_as
from tailrace_cli.dev.postgres_server import PostgresServer
from tailrace_cli.services import WITH_SCHEMAS

TENANTS = ("acme", "globex")
TOKENS = {tenant: f"{tenant}-token-for-tests-0123456789" for tenant in TENANTS}
OPERATOR_TOKEN = "operator-token-for-tests-0123456789"
POOLS = ("default", "billing", "open", "far", "theirs")
"""Each has an account on the tests' servers."""


def new_nats_server(folder, tenants=TENANTS, **options):
    passwords = {account: f"password-of-{account}" for account in users(POOLS, tenants)}
    return NatsServer(folder, port=free_port(), passwords=passwords, **options)


async def service_urls(nats_servers, postgres_url):
    """The `services` setting, once the database has the roles."""
    passwords = {service: f"password-of-{service}" for service in WITH_SCHEMAS}
    await create_roles(postgres_url, {name: _hashed_once(each) for name, each in passwords.items()})
    urls = {
        service: {"nats_url": ",".join(server.service_url(service) for server in nats_servers)}
        for service in services_with(POOLS)
    }
    for service, password in passwords.items():
        urls[service]["postgres_url"] = url_as(service, password, postgres_url)
    return urls


def _hashed_once(password):
    """Its SCRAM verifier. Postgres would take 4,096 rounds, as then would each connection."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 1)
    stored = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = salt, stored, hmac.digest(salted, b"Server Key", "sha256")
    return "SCRAM-SHA-256$1:{}${}:{}".format(*(b64encode(part).decode() for part in parts))


def merged(base, overrides):
    result = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_tables else value
    return result


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("postgres")
    password = secrets.token_hex()
    with PostgresServer(folder, port=free_port(), password=password, durable=False) as server:
        yield server


async def _migrated_template(admin, server):
    """Copying it takes less time than the migrations do."""
    name = "migrated"
    if not await admin.fetchval("SELECT true FROM pg_database WHERE datname = $1", name):
        await admin.execute(f"CREATE DATABASE {name}")
        urls = await service_urls([], server.database_url(name))
        for service in "gateway", "ledger", "guardrail":
            settings = Settings(postgres_url=urls[service]["postgres_url"])
            async with open_schema(settings, service, f"tailrace_{service}"):
                pass
    return name


@pytest.fixture
async def postgres_url(postgres_server, request):
    """An empty database. For a `stack`, it has the tables already, unless `unmigrated`."""
    name = f"test_{secrets.token_hex(8)}"
    admin = await asyncpg.connect(postgres_server.url)
    template = "template1"
    if "stack" in request.fixturenames and not request.node.get_closest_marker("unmigrated"):
        template = await _migrated_template(admin, postgres_server)
    await admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    yield postgres_server.database_url(name)
    await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
    await admin.close()


@pytest.fixture
def nats_server(tmp_path_factory):
    """An empty server: `.url`, `.tenant_url("acme")`, `.stop()`, `.start()`, `.process.kill()`."""
    with new_nats_server(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture
def settings_overrides():
    """Redefine or parametrize this to change `settings`. Tables are merged key by key."""
    return {}


@pytest.fixture
def make_settings(nats_server, postgres_url, settings_overrides, request):
    """`make_settings(runner={"ack_wait": 1})`: the test's settings, with further changes."""
    values = {
        "nats_url": nats_server.url,
        "postgres_url": postgres_url,
        "operator_token": OPERATOR_TOKEN,
        "tenants": {tenant: {"token": token} for tenant, token in TOKENS.items()},
        "gateway": {"port": free_port()},
    }
    values = merged(values, settings_overrides)
    for marker in reversed(list(request.node.iter_markers("settings"))):
        values = merged(values, marker.kwargs)
    return lambda **overrides: Settings.model_validate(merged(values, overrides))


@pytest.fixture
def settings(make_settings):
    """Change them with `@pytest.mark.settings(runner={"ack_wait": 1})` or `settings_overrides`."""
    return make_settings()


@pytest.fixture
async def bus(settings):
    from tailrace.bus import connect

    async with connect(settings, "test") as bus:
        yield bus
