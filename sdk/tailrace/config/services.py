"""The sections that say how the services run: pools, gateway, runner and storage."""

from datetime import timedelta
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from tailrace.config.base import (
    AgentName,
    Count,
    Seconds,
    Section,
    TenantName,
)

DEFAULT_POOL = "default"


def runner_of(pool: str) -> str:
    """The name of a pool's runners, as a service."""
    return f"runner-{pool}"


class PoolConfig(Section):
    app: str
    tenants: tuple[TenantName, ...] | None = None
    """Who may use the pool's agents; every tenant if absent."""


def _origin(origin: str) -> str:
    parts = urlsplit(origin)
    if origin != "*" and (
        not parts.hostname or origin != f"{parts.scheme}://{parts.netloc}".lower()
    ):
        raise ValueError("write it as a browser does, like https://app.example.com, with no path")
    return origin


class GatewayConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    url: str | None = None
    """Where clients and the CLI reach it, if not at host and port."""
    stall_grace: Seconds = 60
    """How long past its slowest step a run may be silent before another runner gets it."""
    cors_origins: tuple[Annotated[str, AfterValidator(_origin)], ...] = ()
    """The sites whose pages may call the gateway from a browser."""
    default_agent: AgentName | None = None
    """Whose A2A card is at the root."""


class RunnerConfig(Section):
    slots: Count = 1024
    """Runs that one runner holds at once."""
    ack_wait: Seconds = 6
    """How long a dead runner's runs wait for another."""
    drain: Seconds = 25
    """How long steps in flight may take to finish after SIGTERM."""
    frozen_after: Seconds = 120
    """A runner whose event loop is blocked for this long exits."""


class StorageConfig(Section):
    replicas: Literal[1, 3, 5] = 1
    partitions: Annotated[int, Field(gt=0, le=256)] = 4
    """Journal streams. Fixed once a deployment has started."""
    retention_days: Annotated[float, Field(gt=0, le=36_500)] = 30
    journal_bytes: Count = 16 << 30
    payload_bytes: Count = 16 << 30
    intake_bytes: Count = 256 << 20
    """For each tenant."""
    results_bytes: Count = 1 << 30
    """For each tenant."""

    @property
    def retention(self) -> timedelta:
        return timedelta(days=self.retention_days)


class ServiceUrls(Section):
    nats_url: SecretStr | None = None
    postgres_url: SecretStr | None = None
