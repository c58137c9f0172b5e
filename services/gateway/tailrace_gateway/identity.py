"""Who is calling, and the checks that every door makes. The tenant comes from the credential."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256

from tailrace.errors import AccessDenied, RequestError
from tailrace_schemas import scopes
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.identity import granted

TENANT_HEADER = "Tailrace-Tenant"
OPERATOR = "operator"


@dataclass(frozen=True, slots=True)
class Caller:
    acts_for: str | None
    """None for the operator when it names no tenant."""
    principal: str
    """What can be revoked: `operator`, `tenant:NAME`, `nats:NAME`, `oidc:ISSUER` or a key's id.
    A minted token has its maker's."""
    scopes: tuple[str, ...] = (scopes.ANY,)
    user: str | None = None
    """If set, the caller reaches nothing of any other user."""
    subject: str | None = None
    """Whom an issuer vouched for."""
    agents: tuple[str, ...] | None = None
    """If set, the only agents that it may start."""
    expires_at: datetime | None = None

    @classmethod
    def on_nats(cls, tenant: str) -> "Caller":
        return cls(tenant, f"nats:{tenant}")

    @property
    def tenant(self) -> str:
        if self.acts_for is None:
            raise RequestError(f"The operator must name a tenant in the {TENANT_HEADER} header.")
        return self.acts_for

    @property
    def is_operator(self) -> bool:
        return self.principal == OPERATOR and self.user is None

    @property
    def person(self) -> str | None:
        return self.user or self.subject

    @property
    def name(self) -> str:
        return f"{self.person} ({self.principal})" if self.person else self.principal

    def require_operator(self) -> None:
        if not self.is_operator:
            raise AccessDenied("Only the operator's token may do this.")

    def require(self, *wanted: str) -> None:
        if lacking := scopes.missing(self.scopes, wanted):
            raise AccessDenied(f"This credential lacks the scope {', '.join(lacking)}.")

    def may_start(self, agent: str) -> bool:
        return self.agents is None or agent in self.agents

    def require_agent(self, agent: str) -> None:
        if not self.may_start(agent):
            raise AccessDenied(f"This token may not start the agent {agent}.")

    def user_meant(self, named: str | None) -> str | None:
        """The user that a request is about. A user's credential can mean only its own."""
        if self.user is None:
            return named
        if named not in (None, self.user):
            raise AccessDenied("This credential is one user's, and cannot name another.")
        return self.user

    def may_see(self, user: str | None) -> bool:
        """Whether a thing of this tenant that belongs to `user` exists, for this caller."""
        return self.user is None or self.user == user

    def shared(self, held: Iterable[str]) -> tuple[str, ...]:
        """Those of these scopes that the caller holds too."""
        return scopes.intersection(held, self.scopes)

    def handing_on(
        self, roles: Iterable[str], wanted: Iterable[str], known: Mapping[str, tuple[str, ...]]
    ) -> tuple[str, ...]:
        """The scopes of a credential that this caller makes: never more than its own."""
        for role in roles:
            if role not in known:
                raise RequestError(f"There is no role {role[:64]!r}, only {', '.join(known)}.")
        given = granted(roles, wanted, known)
        if lacking := scopes.missing(self.scopes, given):
            raise AccessDenied(f"This credential cannot give what it lacks: {', '.join(lacking)}.")
        return given


@dataclass(frozen=True, slots=True)
class Standing:
    """A principal that has not been revoked."""

    scopes: tuple[str, ...]
    digest: bytes
    """Goes into the signature of the tokens that it mints, so they die when it is replaced."""


def hashed(token: str) -> bytes:
    """Tokens are looked up by this, so that the time taken says nothing about their prefix."""
    return sha256(token.encode()).digest()


def unauthenticated(why: str) -> AccessDenied:
    return AccessDenied(why, code=ErrorCode.UNAUTHENTICATED)
