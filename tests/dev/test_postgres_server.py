import shutil
import stat

import asyncpg
import pytest

from tailrace_cli.dev.ports import free_port
from tailrace_cli.dev.postgres_server import PostgresServer


async def query(url, sql):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


async def test_data_outlives_a_restart_and_a_copy_under_a_private_folder(tmp_path):
    private = tmp_path / "a private földer"
    private.mkdir(mode=0o700)
    (private / "postgres" / "draft" / "left by an interrupted start").mkdir(parents=True)
    server = PostgresServer(private / "postgres", port=free_port(), password="secret")
    with server:
        await query(server.url, "CREATE TABLE kept AS SELECT 'é' AS value")
    copy = shutil.copytree(private / "postgres", private / "copy")
    with PostgresServer(copy, port=server.port, password="secret"):
        assert await query(server.url, "SELECT value FROM kept") == "é"
        assert await query(server.url, "SHOW fsync") == "on"
    assert stat.S_IMODE(private.stat().st_mode) == 0o700


async def test_a_password_is_required(postgres_url):
    assert await query(postgres_url, "SELECT 1") == 1
    with pytest.raises(asyncpg.InvalidPasswordError):
        await asyncpg.connect(postgres_url, password="wrong")
