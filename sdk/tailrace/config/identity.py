"""The `[identity]` section."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from tailrace.config.base import (
    Scopes,
    Section,
    TenantName,
)
from tailrace_schemas import identity, scopes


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
