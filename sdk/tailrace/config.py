"""The shape of the configuration. `tailrace.config_loader` reads it from its sources."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, model_validator

from tailrace.budget import Dollars
from tailrace.config_base import (
    AgentName,
    Count,
    PoolName,
    Scopes,
    Seconds,
    SecretName,
    Section,
    TenantName,
)
from tailrace.config_harness import HarnessConfig
from tailrace.config_proxy import ProxyConfig
from tailrace.config_sandbox import SandboxConfig
from tailrace.config_tls import TlsConfig
from tailrace.config_webhooks import WebhooksConfig
from tailrace.egress_rules import rule_from
from tailrace_schemas import identity, policy, scopes

DEFAULT_POOL = "default"
SECRET_PREFIX = "TAILRACE_SECRET_"
DEFAULT_EMBEDDING_MODEL = "Xenova/all-MiniLM-L6-v2"


def runner_of(pool: str) -> str:
    """The name of a pool's runners, as a service."""
    return f"runner-{pool}"


class Price(Section):
    """US dollars per million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class DeclaredCapabilities(Section):
    """Whatever is left out comes from what is known of the model."""

    tools: bool | None = None
    structured_output: bool | None = None
    vision: bool | None = None
    documents: bool | None = None
    context_window: Count | None = None


class ModelConfig(Section):
    api: Literal["anthropic", "openai-responses", "openai-chat", "gemini", "scripted"]
    model: str
    """The provider's model id; for `scripted`, the `module:name` of the script."""
    base_url: str | None = None
    api_key_env: str | None = None
    cloud: Literal["bedrock", "vertex", "foundry", "azure"] | None = None
    region: str | None = None
    project: str | None = None
    api_version: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")] | None = None
    """Azure's or Gemini's, in place of the default."""
    max_output_tokens: Count = 8192
    price: Price | None = None
    timeout: Seconds = 600
    idle_timeout: Seconds = 300
    """How long a stream may be silent."""
    reasoning: (
        Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | Count | None
    ) = None
    """An effort, or a number of tokens. The provider's default if absent."""
    prompt_cache: bool = True
    capabilities: DeclaredCapabilities = Field(default_factory=DeclaredCapabilities)
    classes: tuple[Literal["cheap", "smart", "reasoning"], ...] = ()
    """An agent that names one of these gets the first alias in it that can do its job."""
    fallback: tuple[str, ...] = ()
    """Aliases that a run moves to, in order, when this one's provider fails."""
    concurrency: Count | None = None
    """The most calls at once from one runner to this provider, under any alias."""


class PeriodBudget(Section):
    usd: Dollars
    per: Literal["day", "month"] = "month"
    alerts: tuple[Annotated[int, Field(gt=0, le=100)], ...] = (50, 80, 100)
    """Percentages of the budget at which an alert is published."""


class Rate(Section):
    tasks: Count
    per: Literal["second", "minute", "hour"] = "second"


class PolicyConfig(Section):
    """A guardrail policy. `tailrace_schemas.policy` has the shape of its rules."""

    autonomy: policy.Autonomy = "default"
    agent_autonomy: dict[AgentName, policy.Autonomy] = {}
    dry_run: bool = False
    rules: tuple[dict[str, Any], ...] = ()

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        self.parsed()
        return self

    def parsed(self) -> policy.Policy:
        from tailrace.guards.parsing import parse_policy  # Only a policy needs RE2.

        return parse_policy(policy.PolicyDraft(**dict(self)))


class SecretReference(Section):
    env: str | None = None
    file: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError('write { env = "VARIABLE" } or { file = "PATH" }')
        if self.env is not None and not self.env.isidentifier():
            raise ValueError("env names a variable, and is not the secret itself")
        if self.env is not None and self.env.startswith(SECRET_PREFIX):
            raise ValueError(f"other tenants could read a {SECRET_PREFIX} variable by its name")
        return self


def _egress_rule(text: str) -> str:
    rule_from(text)
    return text


EgressRule = Annotated[str, AfterValidator(_egress_rule)]


class EgressLists(Section):
    allow: tuple[EgressRule, ...] = ()
    """May be reached although they are not public."""
    deny: tuple[EgressRule, ...] = ()
    only: tuple[EgressRule, ...] | None = None
    """If given, nothing else may be reached."""


class EgressConfig(EgressLists):
    max_response_bytes: Count = 8 << 20
    """After decompression."""
    max_redirects: Annotated[int, Field(ge=0, le=20)] = 5
    timeout: Seconds = 30
    """For a whole fetch, with its redirects."""


class TenantConfig(Section):
    token: SecretStr | None = None
    """The product's bearer token. Give it by environment; `tailrace dev` makes one."""
    budget: PeriodBudget | None = None
    user_budget: PeriodBudget | None = None
    """Applies to each user separately."""
    agent_budgets: dict[str, PeriodBudget] = {}
    max_running: Count = 256
    """The tenant's share of each pool."""
    max_queued: Count = 100_000
    max_schedules: Count = 10_000
    max_user_schedules: Count = 100
    rate: Rate | None = None
    secrets: dict[SecretName, SecretReference] = {}
    egress: EgressLists = Field(default_factory=EgressLists)
    policy: PolicyConfig | None = None


class PoolConfig(Section):
    app: str
    tenants: tuple[TenantName, ...] | None = None
    """Who may use the pool's agents; every tenant if absent."""


def is_private_channel(url: str) -> bool:
    """Whether nobody on the way can read or alter what is fetched from it."""
    parts = urlsplit(url)
    is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    return bool(parts.hostname) and (
        parts.scheme == "https" or (parts.scheme == "http" and is_local)
    )


def _private_url(url: str) -> str:
    if not is_private_channel(url):
        raise ValueError("it must be an https URL; http will do only on this machine")
    return url


def _origin(origin: str) -> str:
    parts = urlsplit(origin)
    if origin != "*" and (
        not parts.hostname or origin != f"{parts.scheme}://{parts.netloc}".lower()
    ):
        raise ValueError("write it as a browser does, like https://app.example.com, with no path")
    return origin


PrivateUrl = Annotated[str, AfterValidator(_private_url)]
RoleName = Annotated[str, Field(pattern=f"^{identity.ROLE.pattern}$")]
SigningAlgorithm = Literal[
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]


class IssuerConfig(Section):
    url: PrivateUrl
    """Exactly as its tokens' `iss` has it."""
    audience: Annotated[str, Field(min_length=1)]
    tenants: Annotated[tuple[TenantName, ...], Field(min_length=1)]
    """Those that it may speak for."""
    tenant_claim: str | None = None
    jwks_url: PrivateUrl | None = None
    """Instead of discovery."""
    algorithms: Annotated[tuple[SigningAlgorithm, ...], Field(min_length=1)] = ("RS256", "ES256")
    user_claim: str = "sub"
    user_prefix: str = ""
    """Keeps apart the users of two issuers."""
    bind_user: bool = True
    """False for staff and machines, whose tokens reach the whole tenant."""
    roles: tuple[RoleName, ...] = ("user",)
    """Every token has these."""
    roles_claim: str | None = None
    role_map: dict[str, RoleName] | None = None
    """From the claim's values to roles. Without it, the values are the roles' names."""
    scopes_claim: str | None = None
    max_scopes: Scopes = (scopes.ANY,)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if len(self.tenants) > 1 and self.tenant_claim is None:
            raise ValueError("with several tenants, tenant_claim must say which a token is for")
        if self.role_map is not None and self.roles_claim is None:
            raise ValueError("role_map needs roles_claim")
        if not self.bind_user and "roles" not in self.model_fields_set:
            raise ValueError(
                "with bind_user = false, say which roles every token has, such as roles = []"
            )
        return self


class IdentityConfig(Section):
    roles: dict[RoleName, Scopes] = {}
    """Beside the built-in ones, or in their place."""
    issuers: dict[TenantName, IssuerConfig] = {}
    key_grace: Annotated[float, Field(ge=1)] = 300
    """How long API keys go on working while Postgres cannot confirm them."""
    longest_token: Annotated[float, Field(ge=1, le=86_400)] = 3600

    @property
    def all_roles(self) -> dict[str, tuple[str, ...]]:
        return {**identity.BUILT_IN_ROLES, **self.roles}

    @model_validator(mode="after")
    def _issuers_fit(self) -> Self:
        seen: dict[tuple[str, str], str] = {}
        for name, issuer in self.issuers.items():
            if (first := seen.setdefault((issuer.url, issuer.audience), name)) != name:
                raise ValueError(f"the issuers {first} and {name} have the same url and audience")
            if unknown := {*issuer.roles, *(issuer.role_map or {}).values()} - {*self.all_roles}:
                raise ValueError(f"the issuer {name} gives {min(unknown)}, which is not a role")
        return self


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


class GuardConfig(Section):
    max_input_bytes: Count = 1 << 20
    max_context_bytes: Count = 64 << 10
    max_tool_result_bytes: Count = 8 << 20
    max_output_bytes: Count = 512 << 10
    max_tool_arguments_bytes: Count = 1 << 20
    max_memory_write_bytes: Count = 1 << 20
    max_telemetry_bytes: Count = 8 << 20
    policy: PolicyConfig | None = None
    """For every tenant."""
    custom: dict[str, str] = {}
    """The `module:name` of each guard that a rule may use, by the name that rules know it by."""
    ner_model: str | None = None
    """A name on the Hugging Face Hub, or a folder. With it, people and places are found too."""
    timeout: Seconds = 2
    """For all the rules of one check."""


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


class EmbeddingConfig(Section):
    api: Literal["local", "openai"] = "local"
    model: Annotated[str, Field(min_length=1)] = DEFAULT_EMBEDDING_MODEL
    """A model that fastembed supports, or the provider's id of one."""
    folder: str | None = None
    """A copy of the local model's files, to use instead of downloading them."""
    base_url: str | None = None
    api_key_env: str | None = None
    price: Dollars | None = None
    """Per million tokens."""
    timeout: Seconds = 20

    @model_validator(mode="after")
    def _fits_api(self) -> Self:
        if self.api == "local":
            if self.base_url or self.api_key_env or self.price:
                raise ValueError('base_url, api_key_env and price need api = "openai"')
        elif self.price is None or self.model == DEFAULT_EMBEDDING_MODEL or self.folder:
            raise ValueError(
                'api = "openai" takes no folder, and needs a model and its price in dollars per '
                'million tokens, such as price = "0.02" ("0" if it is free)'
            )
        return self


class MemoryConfig(Section):
    embeddings: EmbeddingConfig = Field(default_factory=EmbeddingConfig)
    vector_store: Literal["qdrant", "pgvector"] = "qdrant"
    qdrant_url: Annotated[str, Field(pattern=r"^https?://[^\s@]+$")] | None = None
    """Without it, each replica has a Qdrant of its own, in its process."""
    qdrant_api_key: SecretStr | None = None
    reranker: str = "Xenova/ms-marco-MiniLM-L-6-v2"
    reranker_folder: str | None = None
    threads: Count | None = None
    """For embedding documents locally. If absent, one for each core, up to four."""
    cached_chunks: Count = 500_000
    """A replica keeps indexes of this many chunks, of the collections that were used last."""
    redis_url: SecretStr | None = None
    """Keep working memory in this Redis, and not in Postgres."""
    half_life_days: Annotated[float, Field(ge=0.001, le=36_500)] = 90
    """A memory loses half of the advantage of being new in this time."""

    @model_validator(mode="after")
    def _has_one_store(self) -> Self:
        if self.vector_store == "pgvector" and self.qdrant_url:
            raise ValueError('qdrant_url cannot be used with vector_store = "pgvector"')
        return self


class ServiceUrls(Section):
    nats_url: SecretStr | None = None
    postgres_url: SecretStr | None = None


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
