"""HTTP: scans and guardrail policies. The guardrail answers; this decides whose policy is meant."""

from typing import Annotated

from msgspec import Meta, Struct

from tailrace.errors import AccessDenied
from tailrace.guards import calls
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.checks import ScanReport, ScanRequest
from tailrace_schemas.policy import (
    HistoryQuery,
    Owner,
    PolicyChange,
    PolicyDraft,
    PolicyHistory,
    PolicyKey,
    PolicyRollback,
    PolicyVersion,
    Version,
)


class WhichPolicy(Struct, forbid_unknown_fields=True):
    owner: Annotated[Owner | None, Meta(description="The caller, if not given.")] = None


class WhichVersions(WhichPolicy):
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    before: Version | None = None


class RollbackTarget(Struct, forbid_unknown_fields=True):
    version: Version | None = None


async def scan_text(call: Call) -> ScanReport:
    """Where a text holds secrets and personal data. Offsets count code points."""
    return await call.ask(calls.SCAN, call.body)


async def get_policy(call: Call) -> PolicyVersion:
    """The caller's policy that is in force, besides those of the configuration.

    The operator has one over every tenant, and one for each tenant that it names.
    """
    key = _key(call)
    found = await call.ask(calls.POLICY_HISTORY, HistoryQuery(key, limit=1))
    return found.versions[0] if found.versions else PolicyVersion(key.tenant, key.owner, 0, {})


async def set_policy(call: Call) -> PolicyVersion:
    """Replace the policy, as a new version. It can only tighten what other policies say."""
    return await call.ask(calls.SET_POLICY, PolicyChange(_key(call), call.caller.name, call.body))


async def policy_history(call: Call) -> PolicyHistory:
    """The policy's versions, the newest first."""
    query = HistoryQuery(_key(call), call.query.limit, call.query.before)
    return await call.ask(calls.POLICY_HISTORY, query)


async def roll_back_policy(call: Call) -> PolicyVersion:
    """Put an earlier version in force as a new one: by default, the one before this."""
    rollback = PolicyRollback(_key(call), call.caller.name, call.body.version)
    return await call.ask(calls.ROLL_BACK_POLICY, rollback)


def _key(call: Call) -> PolicyKey:
    if call.caller.is_operator and call.query.owner != "tenant":
        return PolicyKey(call.caller.acts_for, "operator")
    if call.query.owner == "operator":
        raise AccessDenied("Only the operator's token may see or change the operator's policies.")
    return PolicyKey(call.tenant, "tenant")


_POLICY = "/v1/guard/policy"

ROUTES = [
    Route(
        "POST",
        "/v1/guard/scan",
        scan_text,
        ScanReport,
        body=ScanRequest,
        scope="guard:scan",
        audit="no",
    ),
    Route("GET", _POLICY, get_policy, PolicyVersion, query=WhichPolicy, scope="policy:read"),
    Route(
        "PUT",
        _POLICY,
        set_policy,
        PolicyVersion,
        query=WhichPolicy,
        body=PolicyDraft,
        scope="policy:write",
    ),
    Route(
        "GET",
        f"{_POLICY}/history",
        policy_history,
        PolicyHistory,
        query=WhichVersions,
        scope="policy:read",
    ),
    Route(
        "POST",
        f"{_POLICY}/rollback",
        roll_back_policy,
        PolicyVersion,
        query=WhichPolicy,
        body=RollbackTarget,
        scope="policy:write",
    ),
]
