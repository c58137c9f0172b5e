"""`tailrace setup`."""

import json
import re

from cyclopts import App

from tailrace.config_loader import configured_settings
from tailrace.errors import ConfigError
from tailrace_cli.dev.nats_config import nats_config, users
from tailrace_cli.dev.postgres_roles import roles_sql
from tailrace_cli.services import WITH_SCHEMAS

app = App(name="setup", help="Print what a deployment's NATS and Postgres must be given.")


@app.command(sort_key=1)
def nats(
    *,
    listen: str = "0.0.0.0:4222",
    store_dir: str = "/data",
    server_version: str = "2.10",
) -> None:
    """Print nats-server's configuration. It names a variable for each password, and holds none.

    Args:
        listen: The address for clients.
        store_dir: The folder for JetStream's data.
        server_version: The server's version, if it is older than 2.10.
    """
    if not re.fullmatch(r"\d+(\.\d+)+", server_version):
        raise ConfigError("Write --server-version like 2.9.")
    settings = configured_settings()
    variables = {
        user: f"$NATS_PASSWORD_{user.replace('-', '_')}"
        for user in users(settings.all_pools, settings.tenants)
    }
    if len(set(variables.values())) < len(variables):
        raise ConfigError("Two tenants or pools differ only by - and _. Rename one.")
    config = nats_config(
        version=tuple(map(int, server_version.split("."))),
        listen=listen,
        store_dir=store_dir,
        passwords=variables,
        partitions=settings.storage.partitions,
    )
    # The server expands a variable only outside quotes.
    print(re.sub(r'"(\$NATS_PASSWORD_\w+)"', r"\1", json.dumps(config, indent=2)))


@app.command(sort_key=2)
def postgres() -> None:
    """Print the SQL that makes each service's role and schema. It is for psql."""
    passwords = {service: f":'{service}_password'" for service in WITH_SCHEMAS}
    pgvector = configured_settings().memory.vector_store == "pgvector"
    print(roles_sql(passwords, pgvector=pgvector), end="")
