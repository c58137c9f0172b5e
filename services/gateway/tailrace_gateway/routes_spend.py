"""HTTP: usage, budgets and the ledger's audit. The ledger answers; this decides who may ask."""

import asyncio
from collections.abc import AsyncIterator
from datetime import date
from typing import Annotated, get_args

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response, StreamingResponse

from tailrace.bus import ledger_calls
from tailrace.errors import AccessDenied, RequestError, TailraceError
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.ledger import (
    MAX_USAGE_ROWS,
    BudgetChange,
    BudgetKey,
    BudgetList,
    BudgetQuery,
    BudgetStatus,
    Dimension,
    NewBudget,
    Scope,
    UsageQuery,
    UsageReport,
    Verification,
    VerifyQuery,
)
from tailrace_schemas.task import Label

_DIMENSIONS: dict[str, Dimension] = {name: name for name in get_args(Dimension.__value__)}
_SILENCE_SECONDS = 20.0
_TOP = "Only the names that spent most have rows. The rest share rows with no name."

_Count = Annotated[int, Meta(ge=1, le=MAX_USAGE_ROWS)]


class UsageFilter(Struct, forbid_unknown_fields=True, rename={"first": "from", "last": "to"}):
    by: Annotated[str, Meta(description=f"Any of {', '.join(_DIMENSIONS)}, with commas.")] = ""
    first: Annotated[date | None, Meta(description="The first day, in UTC.")] = None
    last: Annotated[date | None, Meta(description="The last day, which is included.")] = None
    user: Annotated[Label | None, Meta(description="Only this user's share.")] = None
    top: Annotated[_Count | None, Meta(description=_TOP)] = None


class WhichBudget(Struct, forbid_unknown_fields=True):
    scope: Scope
    name: str = ""


async def usage(call: Call) -> UsageReport:
    """What was spent and is held, with every charge made before this request.

    The operator gets every tenant's, unless it names one.
    """
    asked = ",".join(call.request.query_params.getlist("by")).replace(",", " ").split()
    if unknown := [name for name in asked if name not in _DIMENSIONS]:
        raise RequestError(
            f"Usage cannot be grouped by {unknown[0][:64]!r}, only by {', '.join(_DIMENSIONS)}."
        )
    by = tuple(_DIMENSIONS[name] for name in asked)
    chosen = call.query
    query = UsageQuery(call.caller.acts_for, by, chosen.first, chosen.last, chosen.user, chosen.top)
    return await call.ask(ledger_calls.USAGE, query)


async def budgets(call: Call) -> BudgetList:
    """The budgets in force, with what each has spent and holds in its current period.

    The operator gets every tenant's, unless it names one.
    """
    return await call.ask(ledger_calls.LIST_BUDGETS, BudgetQuery(call.caller.acts_for))


async def set_budget(call: Call) -> BudgetStatus:
    """Set a budget, over any configured one. A tenant may set only those of its users."""
    _require_authority(call, call.body.scope)
    return await call.ask(ledger_calls.SET_BUDGET, BudgetChange(call.tenant, call.body))


async def remove_budget(call: Call) -> None:
    """Remove a budget that was set here; the configured one, if any, applies again."""
    _require_authority(call, call.query.scope)
    key = BudgetKey(call.tenant, call.query.scope, call.query.name)
    await call.ask(ledger_calls.REMOVE_BUDGET, key)


async def verify_ledger(call: Call) -> Verification | Response:
    """Recompute every total from the entries, and compare those with the retained journals.

    A long check sends spaces ahead of its answer, to keep the connection open.
    """

    async def verify() -> Verification | TailraceError:
        try:
            return await call.ask(ledger_calls.VERIFY, VerifyQuery())
        except TailraceError as error:  # It is the caller's answer, not this task's failure.
            return error

    verifying = call.gateway.spawned.start(verify())

    def outcome() -> Verification:
        if isinstance(found := verifying.result(), TailraceError):
            raise found
        return found

    async def is_done() -> bool:
        await asyncio.wait([verifying], timeout=_SILENCE_SECONDS)
        return verifying.done()

    async def padded() -> AsyncIterator[bytes]:
        while not await is_done():
            yield b" "
        yield msgspec.json.encode(outcome())

    if await is_done():
        return outcome()
    return StreamingResponse(padded(), media_type="application/json")


def _require_authority(call: Call, scope: Scope) -> None:
    if scope != "user" and not call.caller.is_operator:
        raise AccessDenied(f"Only the operator's token may change {scope} budgets.")


ROUTES = [
    Route(
        "GET", "/v1/usage", usage, UsageReport, query=UsageFilter, scope="usage:read", users=True
    ),
    Route("GET", "/v1/budgets", budgets, BudgetList, scope="budgets:read"),
    Route("PUT", "/v1/budgets", set_budget, BudgetStatus, body=NewBudget, scope="budgets:write"),
    Route(
        "DELETE", "/v1/budgets", remove_budget, status=204, query=WhichBudget, scope="budgets:write"
    ),
    Route("POST", "/v1/ledger/verify", verify_ledger, Verification, operator_only=True, audit="no"),
]
