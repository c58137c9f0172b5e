"""Finds the gateway, and the token that belongs to it."""

import os
import re
from dataclasses import dataclass, field
from typing import Self

import msgspec
from yarl import URL

from tailrace.errors import ConfigError
from tailrace.project import DEV_FOLDER, project_root
from tailrace_schemas import names

_TOKEN = re.compile(r"[\x21-\x7e]+")


@dataclass(frozen=True, slots=True)
class Address:
    url: str
    token: str = field(repr=False)
    tenant: str | None


class Credential(msgspec.Struct):
    token: str | None


class Directory(msgspec.Struct):
    """A deployment's address and tokens, in the form of `.tailrace/connection.json`."""

    gateway: str
    tenants: dict[str, Credential]
    operator_token: str | None = None

    @classmethod
    def of_dev(cls, url: str | None) -> Self | None:
        """That of the `tailrace dev` in this project, unless `url` is some other gateway."""
        path = project_root() / DEV_FOLDER / "connection.json"
        try:
            found = msgspec.json.decode(path.read_bytes(), type=cls)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. Restart `tailrace dev`.") from None
        return found if url is None or url.rstrip("/") == found.gateway.rstrip("/") else None

    @property
    def has_tokens(self) -> bool:
        return bool(self.operator_token) or any(each.token for each in self.tenants.values())

    def choose(self, tenant: str | None, *, as_operator: bool = False) -> str:
        """The tenant that was named, or the only one."""
        known = ", ".join(self.tenants) or "none"
        if tenant is None and len(self.tenants) != 1:
            raise ConfigError(f"Name a tenant, with --tenant or tenant=. The tenants are: {known}.")
        # The operator may mean one that is disabled or was added later, which the gateway knows.
        if tenant and self.tenants and tenant not in self.tenants and not as_operator:
            raise ConfigError(f"There is no tenant {tenant!r}. The tenants are: {known}.")
        return tenant or next(iter(self.tenants))

    def token_for(self, tenant: str) -> str | None:
        credential = self.tenants.get(tenant)
        return (credential and credential.token) or self.operator_token


def from_environment() -> tuple[str | None, str | None]:
    return os.environ.get("TAILRACE_URL") or None, os.environ.get("TAILRACE_TOKEN") or None


def locate(url: str | None, token: str | None, tenant: str | None) -> Address:
    """Arguments first, then the environment, then `tailrace dev`."""
    url_variable, token_variable = from_environment()
    url = url_variable if url is None else url
    token = token_variable if token is None else token
    if (url is None or token is None) and (dev := Directory.of_dev(url)):
        url = dev.gateway
        if token is None:
            tenant = dev.choose(tenant)
            token = dev.token_for(tenant)
    if url is None:
        raise ConfigError(
            "No deployment was found. Start `tailrace dev` in this project's folder, "
            "or set TAILRACE_URL and TAILRACE_TOKEN."
        )
    if token is None:
        raise ConfigError(f"There is no token for {_checked(url)}. Set TAILRACE_TOKEN.")
    if not _TOKEN.fullmatch(token := token.strip()):
        raise ConfigError("The token is empty, or holds a space or a character that is not ASCII.")
    if tenant is not None and not names.TENANT.fullmatch(tenant):
        raise ConfigError(f"{tenant!r} is not a tenant's name: use a-z, 0-9, - and _.")
    return Address(_checked(url), token, tenant)


def _checked(text: str) -> str:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.user or url.password or url.query:
        # Not quoted, as it may hold a password.
        raise ConfigError(
            "The gateway's URL must look like http://HOST:PORT, with no credentials and no query."
        )
    return str(url.with_fragment(None)).rstrip("/")
