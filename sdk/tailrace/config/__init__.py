"""The shape of the configuration. `tailrace.config_loader` reads it from its sources."""

from tailrace.config.egress import EgressConfig, EgressLists
from tailrace.config.guards import GuardConfig, PolicyConfig
from tailrace.config.harness import HarnessConfig
from tailrace.config.identity import IdentityConfig, IssuerConfig, is_private_channel
from tailrace.config.memory import DEFAULT_EMBEDDING_MODEL, EmbeddingConfig, MemoryConfig
from tailrace.config.models import DeclaredCapabilities, ModelConfig, Price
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
from tailrace.config.settings import Settings
from tailrace.config.tenants import SECRET_PREFIX, PeriodBudget, Rate, SecretReference, TenantConfig
from tailrace.config.tls import TlsConfig
from tailrace.config.webhooks import WebhooksConfig

__all__ = [
    "DEFAULT_EMBEDDING_MODEL",
    "DEFAULT_POOL",
    "SECRET_PREFIX",
    "DeclaredCapabilities",
    "EgressConfig",
    "EgressLists",
    "EmbeddingConfig",
    "GatewayConfig",
    "GuardConfig",
    "HarnessConfig",
    "IdentityConfig",
    "IssuerConfig",
    "MemoryConfig",
    "ModelConfig",
    "PeriodBudget",
    "PolicyConfig",
    "PoolConfig",
    "Price",
    "ProxyConfig",
    "Rate",
    "RunnerConfig",
    "SandboxConfig",
    "SecretReference",
    "ServiceUrls",
    "Settings",
    "StorageConfig",
    "TenantConfig",
    "TlsConfig",
    "WebhooksConfig",
    "is_private_channel",
    "runner_of",
]
