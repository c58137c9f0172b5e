"""`tailrace setup`."""

import json
import os
import re
import signal
from pathlib import Path

from cyclopts import App

from tailrace.config import Settings
from tailrace.config_loader import configured_settings
from tailrace.errors import ConfigError
from tailrace_cli.dev.account_keeper import Passwords, keep_accounts
from tailrace_cli.dev.files import write_private
from tailrace_cli.dev.nats_config import Config, nats_config, users
from tailrace_cli.dev.nats_config import accounts as nats_accounts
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
        passwords=_variables(settings),
        partitions=settings.storage.partitions,
    )
    if include is not None:
        del config["accounts"]
    print(_written(config) + ("" if include is None else f"include {json.dumps(include)}"))


@app.command(sort_key=3)
async def accounts(file: Path, /, *, pid_file: Path | None = None) -> None:
    """Write the accounts that `setup nats --include` names, and keep them current.

    Args:
        file: The included file. One that exists is left as it is until NATS can be reached.
        pid_file: The server's, to reload it by. Without it, this ends once the file exists.
    """
    settings = configured_settings().for_service("gateway")
    variables = _variables(settings)

    def write(passwords: Passwords) -> bool:
        text = _written({"accounts": nats_accounts(passwords, settings.storage.partitions)})
        changed = not file.exists() or file.read_text() != text
        if changed:
            write_private(file, text)
        return changed

    def reload() -> None:
        assert pid_file is not None
        try:
            os.kill(int(pid_file.read_text()), signal.SIGHUP)
        except (OSError, ValueError) as error:
            file.write_text(f"{file.read_text()}\n")  # So that the next start sees a change.
            raise ConfigError(f"Cannot reload the server that {pid_file} names: {error}.") from None

    if not file.exists():  # noqa: ASYNC240
        write(variables)
    if pid_file is not None:
        await keep_accounts(settings, variables, write, reload)


def _variables(settings: Settings) -> Passwords:
    variables = {
        user: f"$NATS_PASSWORD_{user.replace('-', '_')}"
        for user in users(settings.all_pools, settings.tenants)
    }
    if len(set(variables.values())) < len(variables):
        raise ConfigError("Two tenants or pools differ only by - and _. Rename one.")
    return variables


def _written(config: Config) -> str:
    text = "".join(f"{key}: {json.dumps(value, indent=2)}\n" for key, value in config.items())
    return re.sub(r'"(\$NATS_PASSWORD_\w+)"', r"\1", text)  # Only then is a variable expanded.


@app.command(sort_key=2)
def postgres() -> None:
    """Print the SQL that makes each service's role and schema. It is for psql."""
    passwords = {service: f":'{service}_password'" for service in WITH_SCHEMAS}
    pgvector = configured_settings().memory.vector_store == "pgvector"
    print(roles_sql(passwords, pgvector=pgvector), end="")
