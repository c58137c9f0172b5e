"""What every command that talks to a gateway has in common.

async def agents(*, common: Common = DEFAULTS) -> None:
    async with common.connect() as client:
        common.show(await client.agents(), render)
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cyclopts import Parameter
from rich.console import RenderableType

from tailrace.client import Client
from tailrace.client.address import Credential, Directory, from_environment
from tailrace_cli.commands.terminal import Flag, out, print_json

if TYPE_CHECKING:
    from pydantic import SecretStr

__all__ = ["DEFAULTS", "Common", "Flag", "print_json"]

# Someone is waiting at a prompt. Only a command that follows a run sits out a restart.
_RETRY_SECONDS = 3


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Common:
    tenant: str | None = None
    """The tenant to act for. Optional when there is only one."""
    json: Flag = False
    """Print JSON."""

    def connect(self, *, operator: bool = False) -> Client:
        """A client for the tenant; with `operator`, one that holds the operator's token."""
        return _client(self.tenant, operator=operator, needs_tenant=True)

    def connect_as_operator(self) -> Client:
        """A client for the endpoints that belong to no tenant."""
        return _client(None, operator=True, needs_tenant=False)

    def show[Answer](self, answer: Answer, render: Callable[[Answer], RenderableType]) -> None:
        if self.json:
            print_json(answer)
        else:
            out.print(render(answer), crop=False)

    def command(self, words: str) -> str:
        """A command to suggest, for the same tenant."""
        return f"tailrace {words}" + (f" --tenant {self.tenant}" if self.tenant else "")


DEFAULTS = Common()


def _client(tenant: str | None, *, operator: bool, needs_tenant: bool) -> Client:
    url, token = from_environment()
    # The settings could add nothing to an address and a token.
    is_told = url and token and not operator
    if directory := Directory.of_dev(url) or (None if is_told else _configured(url)):
        url = directory.gateway
        operator_token = directory.operator_token if operator else None
        if needs_tenant and (operator_token or (token is None and directory.has_tokens)):
            tenant = directory.choose(tenant, as_operator=bool(operator_token))
        token = operator_token or token or (directory.token_for(tenant) if tenant else None)
    return Client(url, token, tenant=tenant, retry_for=_RETRY_SECONDS)


def _configured(url: str | None) -> Directory | None:
    from tailrace.config_loader import configured_settings  # A third of a command's time.

    settings = configured_settings()
    tenants = {name: Credential(_revealed(each.token)) for name, each in settings.tenants.items()}
    operator_token = _revealed(settings.operator_token)
    gateway = url or settings.gateway.url
    return Directory(gateway, tenants, operator_token) if gateway else None


def _revealed(secret: "SecretStr | None") -> str | None:
    return secret.get_secret_value() if secret else None
