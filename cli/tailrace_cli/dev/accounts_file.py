"""The file of accounts that a deployment's nats-server includes, and keeping it current."""

import asyncio
import logging
import os
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn
from urllib.parse import urlsplit

from pydantic import SecretStr

from tailrace.config import Settings
from tailrace.config_loader import configured_settings
from tailrace.errors import ConfigError
from tailrace.tasks import background
from tailrace_cli.dev.account_keeper import Passwords, keep_accounts, passwords_with, reload_fully
from tailrace_cli.dev.files import write_private
from tailrace_cli.dev.nats_config import accounts, user_of, users, written
from tailrace_schemas.tenants import TenantRecord

log = logging.getLogger("tailrace.accounts")

_LOOK_SECONDS = 1
_FITS_A_URL = re.compile(r"[A-Za-z0-9_-]+")


class _Sources(NamedTuple):
    settings: Settings
    passwords: Passwords


def password_variables(settings: Settings) -> Passwords:
    variables = {
        user: f"$NATS_PASSWORD_{user.replace('-', '_')}"
        for user in users(settings.all_pools, settings.tenants)
    }
    if len(set(variables.values())) < len(variables):
        raise ConfigError("Two tenants or pools differ only by - and _. Rename one.")
    return variables


class AccountsFile:
    def __init__(self, file: Path, passwords_folder: Path | None) -> None:
        self._file = file
        self._folder = passwords_folder
        self._sources = self._read()
        self._records: Sequence[TenantRecord] = ()

    def create(self) -> None:
        if not self._file.exists():
            self._write(self._sources.passwords)

    async def keep(self, pid_file: Path) -> NoReturn:
        def reload() -> None:
            try:
                os.kill(int(pid_file.read_text()), signal.SIGHUP)
            except (OSError, ValueError) as error:
                # So that the next start sees a change.
                self._file.write_text(f"{self._file.read_text()}\n")
                raise ConfigError(
                    f"Cannot reload the server that {pid_file} names: {error}."
                ) from None

        while True:
            keeping = keep_accounts(*self._sources, self._write, reload, remember=self._remember)
            async with background(keeping):
                self._sources = await self._changed_sources()
            # Before connecting again, since it may be the gateway's password that has changed.
            self._write(passwords_with(self._sources.passwords, self._records))
            await reload_fully(reload)

    def _remember(self, records: Sequence[TenantRecord]) -> None:
        self._records = records

    def _write(self, passwords: Passwords) -> bool:
        partitions = self._sources.settings.storage.partitions
        text = written({"accounts": accounts(passwords, partitions)})
        changed = not self._file.exists() or self._file.read_text() != text
        if changed:
            write_private(self._file, text)
        return changed

    async def _changed_sources(self) -> _Sources:
        if self._folder is None:
            await asyncio.Future()  # A running server cannot be given another variable.
        said = None
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                if (sources := self._read()) != self._sources:
                    return sources
            except ConfigError as error:  # A new pool may well arrive before its password.
                if said != (said := str(error)):
                    log.warning("The accounts stay as they are for now. %s", error)

    def _read(self) -> _Sources:
        settings = configured_settings().for_service("gateway")
        if self._folder is None:
            return _Sources(settings, password_variables(settings))
        names = users(settings.all_pools, settings.tenants)
        passwords = {user: _password_in(self._folder / user) for user in names}
        return _Sources(_as_gateway(settings, passwords), passwords)


def _password_in(file: Path) -> str:
    try:
        password = file.read_text(encoding="ascii", errors="replace").rstrip("\r\n")
    except OSError as error:
        raise ConfigError(f"{file} must hold that user's password: {error.strerror}.") from None
    if not _FITS_A_URL.fullmatch(password):
        raise ConfigError(f"{file}: a password goes into URLs, so use letters, digits, - and _.")
    return password


def _as_gateway(settings: Settings, passwords: Passwords) -> Settings:
    if settings.nats_url is None:
        return settings
    user = user_of("gateway")
    servers = map(urlsplit, settings.nats_url.get_secret_value().split(","))
    urls = (f"{s.scheme}://{user}:{passwords[user]}@{s.netloc.rpartition('@')[2]}" for s in servers)
    return settings.model_copy(update={"nats_url": SecretStr(",".join(urls))})
