"""HTTP: API keys, users' tokens and the audit log."""

from tailrace_gateway.audit import AuditPage
from tailrace_gateway.keys import KeyPage
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.identity import (
    AuditLog,
    CreatedKey,
    Identity,
    Key,
    KeyList,
    NewKey,
    NewToken,
    Token,
)


async def whoami(call: Call) -> Identity:
    """The tenant, user and scopes that this credential stands for."""
    me = call.caller
    return Identity(me.acts_for, me.principal, me.user, me.scopes, me.agents, me.expires_at)


async def create_key(call: Call) -> CreatedKey:
    """Make an API key, with no more than the caller holds. Its token is shown this once."""
    created = await call.gateway.keys.create(call.caller, call.body)
    call.noted["key"] = created.id
    return created


async def list_keys(call: Call) -> KeyList:
    """The tenant's API keys, newest first."""
    return await call.gateway.keys.page(call.tenant, call.query)


async def revoke_key(call: Call) -> Key:
    """End a key and the tokens that it minted. Their runs make no further write."""
    return await call.gateway.keys.revoke(call.tenant, call.path("id"))


async def mint_token(call: Call) -> Token:
    """Make a short-lived token for one user, with no more than the caller holds."""
    return await call.gateway.identities.mint(call.caller, call.body)


async def audit_log(call: Call) -> AuditLog:
    """Administrative acts, newest first. The operator gets every tenant's, unless it names one."""
    return await call.gateway.audit.page(call.caller, call.query)


ROUTES = [
    Route("GET", "/v1/whoami", whoami, Identity, scope=None, users=True),
    Route("POST", "/v1/keys", create_key, CreatedKey, 201, body=NewKey, scope="keys:write"),
    Route("GET", "/v1/keys", list_keys, KeyList, query=KeyPage, scope="keys:read"),
    Route("DELETE", "/v1/keys/{id}", revoke_key, Key, scope="keys:write"),
    Route(
        "POST",
        "/v1/tokens",
        mint_token,
        Token,
        201,
        body=NewToken,
        scope="tokens:mint",
        audit="count",
    ),
    Route("GET", "/v1/audit", audit_log, AuditLog, query=AuditPage, scope="audit:read"),
]
