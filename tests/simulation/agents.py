"""The agent under test: a tool for every combination of effect, key, reconcile, cost and undo."""

from functools import cache
from itertools import product

from tailrace import Agent, AgentRef, Ask, Tool, ToolContext, Waiting, scatter, tool

TIMEOUT = 3.0
UNDOS = "plain", "reconciled", "idempotent"


def _remote(effect, keyed=False, reconciled=False, paid=False, undo=None, asks=False):
    async def body(ctx: ToolContext, item: str) -> str:
        return await ctx.deps.world.receiver.serve(made, ctx, item)

    async def permit(ctx: ToolContext) -> bool | Ask:
        dice = ctx.deps.world.dice
        if dice.fault("authorize refuses"):
            return False
        return Ask("Why not?") if asks or dice.fault("authorize asks") else True

    async def look_up(ctx: ToolContext) -> str | None:
        return await ctx.deps.world.receiver.look_up(ctx.idempotency_key)

    name = effect + "_keyed" * keyed + "_reconciled" * reconciled + "_paid" * paid
    name += f"_undo_{undo}" * bool(undo) + "_asks" * asks
    options = {"key": lambda item: item} if keyed else {}
    if paid:
        options |= {"cost": "0.02", "concurrency": 2}
    retries = 0 if effect == "irreversible" else 1
    made = Tool(body, name=name, effect=effect, timeout=TIMEOUT, retries=retries, **options)
    if effect != "read":
        made.authorize(permit)
    if reconciled:
        made.reconcile(look_up)
    if undo:  # With more tries than a schedule has faults, only a refusal leaves an effect.
        kind = "idempotent" if undo == "idempotent" else "write"
        undoer = made.undo(body, effect=kind, timeout=TIMEOUT, retries=30)
        if undo == "reconciled":
            undoer.reconcile(look_up)
    return made


@tool(effect="read", timeout=TIMEOUT)
async def instant(ctx: ToolContext, item: str) -> str:
    """Waits for nothing, so the driver lets it run before the reply is stored."""
    await ctx.deps.die_if(item == "kills in the tool")
    return "known"


@instant.authorize
async def _may_look(ctx: ToolContext, item: str) -> bool:
    await ctx.deps.die_if(item == "kills in authorize")
    return True


READS = [instant, _remote("read"), _remote("read", paid=True)]
WRITES = [
    _remote(effect, *options)
    for effect in ("idempotent", "write", "irreversible")
    for options in product((False, True), repeat=3)
]
KEYED = [each for each in WRITES if each.key]
UNDOABLE = [
    _remote(effect, *options, undo=undo)
    for effect in ("idempotent", "write")
    for options in product((False, True), repeat=3)
    for undo in UNDOS
]
BOOKING = _remote("idempotent", undo="idempotent")
ASKING = [
    _remote(effect, keyed, reconciled=True, undo=undo, asks=True)
    for effect, undo in (("idempotent", "plain"), ("write", "reconciled"), ("irreversible", None))
    for keyed in (False, True)
]
_SELF = AgentRef("worker", output=int)
DELEGATES = [scatter(_SELF, name="each"), scatter(_SELF, name="all", on_failure="fail")]


@cache
def agent_with(*writes):
    return Agent(
        "worker",
        tools=[*READS, *writes, *DELEGATES],
        output=int,
        version="1",
        max_steps=4,
        max_calls_per_turn=3,
        max_repairs=1,
        max_model_attempts=3,
        max_depth=2,
        waiting=Waiting(remind=2, escalate=6, close=20),
    )
