"""Guardrail policies: what one says, and how its versions are asked for."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tailrace_schemas import names
from tailrace_schemas.checks import Action, Stage

type Autonomy = Literal["default", "ask", "propose"]
type Owner = Literal["operator", "tenant"]
type PersonalKind = Literal["email", "phone", "card", "iban", "ssn", "ip", "person", "place"]

MAX_RULES = 64

AgentName = Annotated[str, Meta(pattern=f"^{names.AGENT.pattern}$")]
ToolName = Annotated[str, Meta(pattern=f"^{names.TOOL.pattern}$")]
RuleName = AgentName
Version = Annotated[int, Meta(ge=1, lt=1 << 31)]

_SOME = Meta(min_length=1, max_length=1000)
_Patterns = Annotated[tuple[Annotated[str, Meta(max_length=1000)], ...], Meta(max_length=100)]
_Terms = Annotated[tuple[Annotated[str, Meta(max_length=200)], ...], Meta(max_length=1000)]
_Hosts = Annotated[tuple[Annotated[str, Meta(max_length=253)], ...], Meta(max_length=1000)]


class BaseRule(
    Struct,
    frozen=True,
    kw_only=True,
    omit_defaults=True,
    forbid_unknown_fields=True,
    tag_field="guard",
):
    name: RuleName
    action: Action
    """What is done when the guard finds something."""
    stages: Annotated[tuple[Stage, ...], _SOME] | None = None
    """Each guard has its own default."""
    agents: Annotated[tuple[AgentName, ...], _SOME] | None = None
    """Only for these agents."""
    tools: Annotated[tuple[ToolName, ...], _SOME] | None = None
    """Only for these tools' arguments and results."""
    dry_run: bool = False
    message: Annotated[str, Meta(max_length=500)] = ""
    """Added to the reason, for whoever is refused or asked."""


class SecretsRule(BaseRule, frozen=True, kw_only=True, tag="secrets"):
    """Finds secrets and card numbers. They are redacted whatever the action."""


class PersonalDataRule(BaseRule, frozen=True, kw_only=True, tag="personal_data"):
    """Finds personal data: every kind that the deployment can, unless `kinds` are given."""

    kinds: Annotated[tuple[PersonalKind, ...], _SOME] | None = None
    reversible: bool = False
    """Redact with placeholders, which tools and the caller get back as the real values."""


class InjectionRule(BaseRule, frozen=True, kw_only=True, tag="injection"):
    """Finds the usual signs of a prompt injection."""


class ContentRule(BaseRule, frozen=True, kw_only=True, tag="content"):
    """Finds terms, as whole words in any case, and RE2 patterns."""

    terms: _Terms = ()
    patterns: _Patterns = ()


class OutputRule(BaseRule, frozen=True, kw_only=True, tag="output"):
    """Finds text that is too long, lacks or has a pattern, or links to a host not allowed."""

    max_characters: Annotated[int, Meta(gt=0)] | None = None
    required: _Patterns = ()
    forbidden: _Patterns = ()
    allowed_hosts: _Hosts | None = None


class ToolsRule(BaseRule, frozen=True, kw_only=True, tag="tools"):
    """Finds calls of any tool outside `allowed`, or of one that is `named`."""

    allowed: Annotated[tuple[ToolName, ...], Meta(max_length=1000)] | None = None
    named: Annotated[tuple[ToolName, ...], _SOME] | None = None


class CustomRule(BaseRule, frozen=True, kw_only=True, tag="custom"):
    """Asks a guard that the operator has configured."""

    use: str
    """Its name in `[guards.custom]`."""


type Rule = (
    SecretsRule
    | PersonalDataRule
    | InjectionRule
    | ContentRule
    | OutputRule
    | ToolsRule
    | CustomRule
)


class _Head(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    autonomy: Autonomy = "default"
    agent_autonomy: dict[AgentName, Autonomy] = {}
    """In place of `autonomy`, for these agents."""
    dry_run: bool = False


class Policy(_Head, frozen=True):
    rules: tuple[Rule, ...] = ()


class PolicyDraft(_Head, frozen=True):
    """A Policy whose rules are yet to be checked, one by one, so that an error can name one."""

    rules: tuple[dict[str, Any], ...] = ()


class PolicyKey(Struct, frozen=True):
    tenant: str | None
    """None for the operator's policy over every tenant."""
    owner: Owner


class PolicyVersion(Struct, frozen=True):
    tenant: str | None
    owner: Owner
    version: int
    """0 until a policy is set."""
    policy: dict[str, Any]
    """A Policy."""
    author: str = ""
    created_at: datetime | None = None


class PolicyHistory(Struct, frozen=True):
    versions: list[PolicyVersion]
    """The newest first."""


class HistoryQuery(Struct, frozen=True):
    key: PolicyKey
    limit: int
    before: int | None = None


class PolicyChange(Struct, frozen=True):
    key: PolicyKey
    author: str
    draft: PolicyDraft


class PolicyRollback(Struct, frozen=True):
    key: PolicyKey
    author: str
    version: int | None
    """None for the one before the current."""
