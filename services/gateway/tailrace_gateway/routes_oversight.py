"""HTTP: runners and queues, guards' verdicts, and links into the console."""

from tailrace_gateway.console.passes import LINK, Pass, Passes
from tailrace_gateway.routing import Call, Route
from tailrace_gateway.verdicts import VerdictFilter, list_verdicts
from tailrace_schemas.oversight import Activity, ConsoleLink, RulingList


async def activity(call: Call) -> Activity:
    """For each agent: its live runners, the tenant's open runs, and whether it is stopped."""
    return await call.gateway.fleet.activity(call.caller)


async def verdicts(call: Call) -> RulingList:
    """What guards redacted, blocked or put to a person in retained runs or at the door."""
    return await list_verdicts(call.gateway.pool, call.tenant, call.query)


async def console_link(call: Call) -> ConsoleLink:
    """Make a link that signs one browser in to the console with this credential."""
    held = Pass(call.request.headers["authorization"], call.caller.acts_for)
    code, until = await Passes(call.gateway.pool).issue(LINK, held, call.caller.expires_at)
    # A browser sends no fragment, so the code reaches no proxy's log and no link preview.
    return ConsoleLink(f"/sign-in#{code}", until)


ROUTES = [
    Route("GET", "/v1/activity", activity, Activity, scope="agents:read"),
    Route("GET", "/v1/verdicts", verdicts, RulingList, query=VerdictFilter, scope="runs:read"),
    Route(
        "POST",
        "/v1/console/links",
        console_link,
        ConsoleLink,
        201,
        scope=None,
        users=True,
        audit="count",
    ),
]
