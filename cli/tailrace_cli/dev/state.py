"""The `.tailrace` folder: what one `tailrace dev` leaves for the next, and for other commands."""

import fcntl
import json
import os
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from tailrace.errors import ConfigError, Conflict
from tailrace.project import DEV_FOLDER, DEV_SETTINGS
from tailrace_cli.dev.files import write_private
from tailrace_cli.dev.nats_config import users
from tailrace_cli.dev.ports import free_port
from tailrace_cli.services import WITH_SCHEMAS
from tailrace_schemas.tenants import TenantRecord


def _secret() -> str:
    return secrets.token_hex(24)


class Identity(msgspec.Struct):
    """What stays the same across restarts, so that clients reconnect with what they have."""

    ports: dict[str, int] = {}
    postgres_password: str = msgspec.field(default_factory=_secret)
    operator_token: str = msgspec.field(default_factory=_secret)
    role_passwords: dict[str, str] = msgspec.field(
        default_factory=lambda: {service: _secret() for service in WITH_SCHEMAS}
    )
    nats_passwords: dict[str, str] = {}
    tokens: dict[str, str] = {}
    tenant_records: Sequence[TenantRecord] = ()
    """As last seen. They are kept in NATS, whose accounts must agree with them from its start."""


class State:
    def __init__(self, project: Path) -> None:
        self.folder = project / DEV_FOLDER
        self.connection = self.folder / "connection.json"
        self.settings = self.folder / DEV_SETTINGS
        self.pids = self.folder / "pids.json"
        self._identity = self.folder / "identity.json"
        self._logs = self.folder / "logs"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep out any other `tailrace dev`. The system lets go however this process ends."""
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            if self.folder.stat().st_uid != os.geteuid():
                # One start under sudo would leave files that the owner could never open again.
                raise ConfigError(
                    f"{self.folder} belongs to another user. Run `tailrace dev` as that user, "
                    "or delete the folder to start again with no data."
                )
            (self.folder / ".gitignore").write_text("*\n")
            self._logs.mkdir(exist_ok=True)
            lock = (self.folder / "lock").open("w")
        except OSError as error:
            raise ConfigError(f"Cannot keep state in {self.folder}: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Conflict(
                    f"`tailrace dev` is already running in {self.folder.parent}. Use that one, "
                    f"or stop it first; its process id is in {self.pids}."
                ) from None
            self.connection.unlink(missing_ok=True)
            try:
                yield
            finally:
                self.connection.unlink(missing_ok=True)

    def identity(self, pools: Collection[str], tenants: Collection[str]) -> Identity:
        """The last start's, with secrets for new tenants and new ports for any that were taken."""
        try:
            identity = msgspec.json.decode(self._identity.read_bytes(), type=Identity)
        except FileNotFoundError:
            identity = Identity()
        except msgspec.DecodeError:
            raise ConfigError(
                f"{self._identity} is damaged. Delete {self.folder} to start again with no data."
            ) from None
        for server in ("nats", "postgres", "gateway"):
            identity.ports[server] = free_port(identity.ports.get(server))
        identity.nats_passwords = {
            name: identity.nats_passwords.get(name) or _secret() for name in users(pools, tenants)
        }
        identity.tokens = {name: identity.tokens.get(name) or _secret() for name in tenants}
        write_json(self._identity, identity)
        return identity

    def remember(self, identity: Identity, tenant_records: Sequence[TenantRecord]) -> None:
        identity.tenant_records = tenant_records
        write_json(self._identity, identity)

    def new_log(self, name: str) -> Path:
        path = self._logs / f"{name}.log"
        path.unlink(missing_ok=True)
        return path


def write_json(path: Path, value: object) -> None:
    write_private(path, json.dumps(msgspec.to_builtins(value), indent=2) + "\n")
