"""Who is calling. The tenant always comes from the credential."""

from dataclasses import dataclass
from hashlib import sha256

from tailrace.config import Settings
from tailrace.errors import AccessDenied, NotFound, RequestError
from tailrace_schemas.errors import ErrorCode

TENANT_HEADER = "Tailrace-Tenant"


@dataclass(frozen=True, slots=True)
class Caller:
    acts_for: str | None
    """None for the operator when it names no tenant."""
    is_operator: bool = False

    @property
    def tenant(self) -> str:
        if self.acts_for is None:
            raise RequestError(f"The operator must name a tenant in the {TENANT_HEADER} header.")
        return self.acts_for

    @property
    def name(self) -> str:
        return "operator" if self.is_operator else f"tenant:{self.acts_for}"

    def require_operator(self) -> None:
        if not self.is_operator:
            raise AccessDenied("Only the operator's token may do this.")


class Identities:
    def __init__(self, settings: Settings) -> None:
        self._tenants = settings.tenants
        tokens = {Caller(name): tenant.token for name, tenant in settings.tenants.items()}
        tokens[Caller(None, is_operator=True)] = settings.operator_token
        # Looked up by hash, so that the time taken says nothing about a token's prefix.
        self._callers = {
            _hashed(token.get_secret_value()): caller for caller, token in tokens.items() if token
        }

    def identify(self, authorization: str, named_tenant: str | None) -> Caller:
        scheme, _, token = authorization.strip().partition(" ")
        caller = self._callers.get(_hashed(token.strip())) if scheme.lower() == "bearer" else None
        if caller is None:
            raise AccessDenied(
                "Send a valid token in the header `Authorization: Bearer TOKEN`.",
                code=ErrorCode.UNAUTHENTICATED,
            )
        if named_tenant is None or named_tenant == caller.acts_for:
            return caller
        if not caller.is_operator:
            raise AccessDenied(f"This token is {caller.acts_for}'s, and cannot act for another.")
        if named_tenant not in self._tenants:
            raise NotFound(f"There is no tenant named {named_tenant[:64]!r}.")
        return Caller(named_tenant, is_operator=True)


def _hashed(token: str) -> bytes:
    return sha256(token.encode()).digest()
