"""The whole configuration, and the part of it that each service gets."""

from typing import Self

from pydantic import Field, SecretStr

from tailrace.config.base import (
    PoolName,
    SecretName,
    Section,
    TenantName,
)
from tailrace.config.egress import EgressConfig
from tailrace.config.guards import GuardConfig
from tailrace.config.harness import HarnessConfig
from tailrace.config.identity import IdentityConfig
from tailrace.config.memory import MemoryConfig
from tailrace.config.models import ModelConfig
from tailrace.config.proxy import ProxyConfig
from tailrace.config.sandbox import SandboxConfig
from tailrace.config.services import (
    DEFAULT_POOL,
    GatewayConfig,
    PoolConfig,
    RunnerConfig,
    ServiceUrls,
    StorageConfig,
    runner_of,
)
from tailrace.config.tenants import SecretReference, TenantConfig
from tailrace.config.tls import TlsConfig
from tailrace.config.webhooks import WebhooksConfig


class Settings(Section):
    app: str | None = None
    """The module that holds the agents: short for one pool, named `default`."""
    pools: dict[PoolName, PoolConfig] = {}
    models: dict[str, ModelConfig] = {}
    pins: dict[str, str] = {}
    """The version to use of a prompt fragment, by the fragment's name."""
    tenants: dict[TenantName, TenantConfig] = {}
    nats_url: SecretStr | None = None
    """With this process's own user; several servers are separated by commas."""
    postgres_url: SecretStr | None = None
    services: dict[str, ServiceUrls] = {}
    """In place of those two, by the service's name or `runner-POOL`."""
    operator_token: SecretStr | None = None
    """The bearer token that may act for any tenant, change budgets and use the stop switch."""
    secrets: dict[SecretName, SecretReference] = {}
    """For every tenant that has none of its own by that name."""
    secrets_folder: str | None = None
    """Holds TENANT/NAME and _shared/NAME."""
    egress: EgressConfig = Field(default_factory=EgressConfig)
    gateway: GatewayConfig = Field(default_factory=GatewayConfig)
    identity: IdentityConfig = Field(default_factory=IdentityConfig)
    runner: RunnerConfig = Field(default_factory=RunnerConfig)
    proxy: ProxyConfig = Field(default_factory=ProxyConfig)
    harness: HarnessConfig = Field(default_factory=HarnessConfig)
    guards: GuardConfig = Field(default_factory=GuardConfig)
    memory: MemoryConfig = Field(default_factory=MemoryConfig)
    webhooks: WebhooksConfig = Field(default_factory=WebhooksConfig)
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig)
    storage: StorageConfig = Field(default_factory=StorageConfig)
    tls: TlsConfig = Field(default_factory=TlsConfig)

    @property
    def all_pools(self) -> dict[str, PoolConfig]:
        return {DEFAULT_POOL: PoolConfig(app=self.app)} if self.app else self.pools

    def for_service(self, service: str) -> Self:
        """With that service's URLs, and no credential that it has no use for."""
        own = self.services.get(service, ServiceUrls())
        changes: dict[str, object] = {
            "nats_url": own.nats_url or self.nats_url,
            "postgres_url": own.postgres_url or self.postgres_url,
            "services": {},
        }
        if service != "gateway":
            tokenless = {n: t.model_copy(update={"token": None}) for n, t in self.tenants.items()}
            changes |= {"operator_token": None, "tenants": tokenless}
        if service.startswith(runner_of("")):
            changes["postgres_url"] = None
        return self.model_copy(update=changes)
