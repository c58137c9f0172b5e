"""The `[webhooks]` section of the configuration."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tailrace.budget import Dollars
from tailrace.config.base import AgentName, Scopes, Seconds, SecretName, Section, TenantName
from tailrace_schemas.approvals import DECIDE

ANYONE = "*"

_HOUR = 3600
_MOST_MODELS = 8
_EVENTS = {
    "github": (
        *("issues.", "issue_comment.", "pull_request."),
        *("pull_request_review.", "pull_request_review_comment."),
    ),
    "slack": ("app_mention", "message."),
    "plane": ("issue.", "issue_comment."),
    "standard": ("",),
}
_KEYS_OF = {
    "github": {"token", "api_url"},
    "slack": {"token", "api_url", "approvers", "approvals_channel"},
    "plane": {"token", "api_url", "workspace"},
    "standard": {"actor_at", "text_at", "thread_at", "endpoint_id"},
}

Url = Annotated[str, Field(pattern=r"^https?://[^\s/@]+(/\S*)?$")]
Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,200}$")]
Names = Annotated[tuple[Name, ...], Field(min_length=1)]
Pointer = Annotated[str, Field(pattern=r"^(/.*)?$")]
"""A JSON pointer, such as `/issue/title`."""
Secrets = Annotated[tuple[SecretName, ...], Field(min_length=1)]
"""Two, while one replaces the other."""


class EndpointConfig(Section):
    tenant: TenantName
    url: Url
    secrets: Secrets
    events: Annotated[tuple[Literal["results", "approvals"], ...], Field(min_length=1)] = (
        "results",
        "approvals",
    )
    agents: Annotated[tuple[AgentName, ...], Field(min_length=1)] | None = None


class RuleConfig(Section):
    on: Names
    allow: Names
    """Who may start a run. It has no default."""
    agent: AgentName
    places: Names | None = None
    labels: Names | None = None
    mention: Name | None = None
    session: Literal["thread", "place", "none"] = "thread"
    input: Literal["text", "payload"] | dict[str, Pointer] = "text"
    models: tuple[str, ...] = ()
    """Always asked for a second opinion."""
    tags: tuple[str, ...] = ()
    """Asked when the text names them in brackets."""
    budget_usd: Dollars | None = None
    timeout: Seconds | None = None
    reply: bool = True
    reply_at: Pointer = ""
    """The part of the output that is posted."""

    @model_validator(mode="after")
    def _fits_a_task(self) -> Self:
        if len({*self.models, *self.tags}) > _MOST_MODELS:
            raise ValueError(f"models and tags may name at most {_MOST_MODELS} aliases")
        return self


class ApproverConfig(Section):
    name: Name
    """As the journal and the audit log are to have it."""
    scopes: Scopes = (DECIDE,)


class SenderConfig(Section):
    kind: Literal["github", "slack", "plane", "standard"]
    tenant: TenantName
    secrets: Secrets
    rules: tuple[RuleConfig, ...] = ()
    scopes: Scopes = ()
    """What its runs may do."""
    bot: tuple[Name, ...] = ()
    """The accounts that agents act as."""
    user_prefix: Annotated[str, Field(pattern=r"^[!-~]{0,50}$")] | None = None
    token: SecretName | None = None
    api_url: Url | None = None
    workspace: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    approvers: dict[str, ApproverConfig] = {}
    approvals_channel: Name | None = None
    actor_at: Pointer | None = None
    text_at: Pointer = ""
    thread_at: Pointer | None = None
    endpoint_id: Annotated[str, Field(pattern=r"^[^.]+$")] | None = None

    @property
    def all_scopes(self) -> tuple[str, ...]:
        return "runs:submit", *self.scopes

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        foreign = set[str]().union(*_KEYS_OF.values()) - _KEYS_OF[self.kind]
        for key in sorted(foreign):
            if getattr(self, key):
                raise ValueError(f"a {self.kind} sender takes no {key}")
        if self.token is None and (self.approvers or self.approvals_channel):
            raise ValueError("approvals need token, to post with")
        if self.kind == "plane" and self.token is not None and self.workspace is None:
            raise ValueError("replies to Plane need workspace, the slug in its URLs")
        for rule in self.rules:
            self._require_usable(rule)
        return self

    def _require_usable(self, rule: RuleConfig) -> None:
        known = _EVENTS[self.kind]
        for event in rule.on:
            if not event.startswith(known):
                examples = ", ".join(each.replace(".", ".*") for each in known)
                raise ValueError(f"{event} is not one of {self.kind}'s events: {examples}")
        if self.kind != "standard":
            if rule.reply and self.token is None:
                raise ValueError("replies need token; or give each rule reply = false")
        elif self.actor_at is None and rule.allow != (ANYONE,):
            raise ValueError('without actor_at nobody has a name, so write allow = ["*"]')


class WebhooksConfig(Section):
    endpoints: dict[TenantName, EndpointConfig] = {}
    senders: dict[TenantName, SenderConfig] = {}
    retry_delays: tuple[Annotated[float, Field(gt=0, le=7 * 24 * _HOUR)], ...] = (
        *(1, 5, 30, 300, 1800),
        *(hours * _HOUR for hours in (2, 5, 10, 14, 20, 24)),
    )
    """Seconds before each retry of a delivery. After the last, it has failed."""


def principal_of(sender: str) -> str:
    return f"webhook:{sender}"
