"""`tailrace setup`."""

import json
import re
from pathlib import Path

from cyclopts import App

from tailrace.config_loader import configured_settings
from tailrace.errors import ConfigError
from tailrace_cli.dev.accounts_file import AccountsFile, password_variables
from tailrace_cli.dev.nats_config import nats_config, written
from tailrace_cli.dev.postgres_roles import roles_sql
from tailrace_cli.services import WITH_SCHEMAS

app = App(name="setup", help="Print what a deployment's NATS and Postgres must be given.")


@app.command(sort_key=1)
def nats(
    *,
    listen: str = "0.0.0.0:4222",
    store_dir: str = "/data",
    server_version: str = "2.10",
    include: str | None = None,
) -> None:
    """Print nats-server's configuration. It names a variable for each password, and holds none.

    Args:
        listen: The address for clients.
        store_dir: The folder for JetStream's data.
        server_version: The server's version, if it is older than 2.10.
        include: Take the accounts from this file, which `tailrace setup accounts` keeps.
    """
    if not re.fullmatch(r"\d+(\.\d+)+", server_version):
        raise ConfigError("Write --server-version like 2.9.")
    settings = configured_settings()
    config = nats_config(
        version=tuple(map(int, server_version.split("."))),
        listen=listen,
        store_dir=store_dir,
        passwords=password_variables(settings),
        partitions=settings.storage.partitions,
    )
    if include is not None:
        del config["accounts"]
    print(written(config) + ("" if include is None else f"include {json.dumps(include)}"))


@app.command(sort_key=3)
async def accounts(
    file: Path, /, *, pid_file: Path | None = None, passwords: Path | None = None
) -> None:
    """Write the accounts that `setup nats --include` names, and keep them current.

    Args:
        file: The included file. One that exists is left as it is until NATS can be reached.
        pid_file: The server's, to reload it by. Without it, this ends once the file exists.
        passwords: A folder with a file for each NATS user, in place of the server's variables.
            Changes to it and to tailrace.toml then apply with no restart.
    """
    kept = AccountsFile(file, passwords)
    kept.create()
    if pid_file is not None:
        await kept.keep(pid_file)


@app.command(sort_key=2)
def postgres() -> None:
    """Print the SQL that makes each service's role and schema. It is for psql."""
    passwords = {service: f":'{service}_password'" for service in WITH_SCHEMAS}
    pgvector = configured_settings().memory.vector_store == "pgvector"
    print(roles_sql(passwords, pgvector=pgvector), end="")
