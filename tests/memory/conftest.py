import os
import secrets
import shutil
import subprocess
from contextlib import AsyncExitStack

import asyncpg
import pytest

from tailrace import Client
from tailrace.errors import Unavailable
from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_server import PostgresServer
from tests.memory import fake_embeddings
from tests.support.deployment import REPOSITORY
from tests.support.servers import TOKENS


@pytest.fixture
async def provider(monkeypatch):
    monkeypatch.setenv("EMBEDDING_KEY", fake_embeddings.KEY)
    async with fake_embeddings.FakeEmbeddings() as fake:
        yield fake


@pytest.fixture
def settings_overrides(provider):
    embeddings = {
        "api": "openai",
        "model": "fake-small",
        "base_url": provider.base_url,
        "api_key_env": "EMBEDDING_KEY",
        "price": fake_embeddings.PRICE,
    }
    return {"memory": {"embeddings": embeddings}}


@pytest.fixture
async def clients(stack):
    """Each tenant's client of a stack that has everything but a runner."""
    await stack.up(without=["runner"])
    await stack.start("memory")
    async with AsyncExitStack() as closing:
        yield {
            tenant: await closing.enter_async_context(Client(stack.url, token, retry_for=0))
            for tenant, token in TOKENS.items()
        }


@pytest.fixture
def notes(clients):
    return clients["acme"].collection("notes")


@pytest.fixture
async def db(postgres_url):
    connection = await asyncpg.connect(postgres_url, server_settings={"search_path": "memory"})
    yield connection
    await connection.close()


@pytest.fixture(scope="session")
def pgvector_server(tmp_path_factory):
    """The installed Postgres if it has pgvector, or else conda-forge's, kept in .cache."""
    folder, password = tmp_path_factory.mktemp("pgvector"), secrets.token_hex()
    server = PostgresServer(folder, port=free_port(), password=password, durable=False)
    if not _has_pgvector(server.programs):
        server.programs = _from_conda_forge()
    try:
        server.start()
    except Unavailable as error:  # Run by root, Postgres may not be let into the repository.
        pytest.skip(f"The Postgres that has pgvector cannot be run: {error}")
    yield server
    server.stop()


def _has_pgvector(programs):
    if not (programs / "pg_config").exists():
        return False
    shared = subprocess.check_output([programs / "pg_config", "--sharedir"], text=True).strip()
    return os.path.exists(f"{shared}/extension/vector--0.7.4--0.8.0.sql")  # noqa: PTH110


def _from_conda_forge():
    prefix = REPOSITORY / ".cache/pgvector"
    if not _has_pgvector(prefix / "bin"):
        if not shutil.which("micromamba"):
            pytest.skip("Postgres lacks pgvector 0.8, and there is no micromamba to install it.")
        command = ["micromamba", "create", "-qyp", prefix, "-c", "conda-forge"]
        done = subprocess.run([*command, "postgresql", "pgvector>=0.8"], capture_output=True)
        if done.returncode:
            pytest.skip(f"micromamba could not install pgvector: {done.stderr[-300:]}")
    return prefix / "bin"


@pytest.fixture
async def pgvector_url(pgvector_server):
    name = f"test_{secrets.token_hex(8)}"
    admin = await asyncpg.connect(pgvector_server.url)
    await admin.execute(f"CREATE DATABASE {name}")
    await admin.close()
    return pgvector_server.database_url(name)
