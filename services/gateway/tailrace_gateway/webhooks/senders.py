"""The configured senders."""

from collections.abc import Callable

from tailrace.config import Settings
from tailrace.config.webhooks import SenderConfig
from tailrace.errors import ConfigError
from tailrace_gateway.webhooks.github import GitHub
from tailrace_gateway.webhooks.plane import Plane
from tailrace_gateway.webhooks.sender import Sender
from tailrace_gateway.webhooks.slack import Slack
from tailrace_gateway.webhooks.standard import Standard

_KINDS: dict[str, Callable[[str, SenderConfig], Sender]] = {
    "github": GitHub,
    "slack": Slack,
    "plane": Plane,
    "standard": Standard,
}


def senders_in(settings: Settings) -> dict[str, Sender]:
    senders = settings.webhooks.senders
    for name, config in senders.items():
        aliases = {alias for rule in config.rules for alias in (*rule.models, *rule.tags)}
        if unknown := aliases - settings.models.keys():
            raise ConfigError(
                f"A rule of webhooks.senders.{name} names {min(unknown)!r}, "
                "which is not an alias in [models]."
            )
    return {name: _KINDS[config.kind](name, config) for name, config in senders.items()}


def source_of(sender: str) -> str:
    """Its tasks' `source`, and the path that it posts to."""
    return f"/webhooks/{sender}"
