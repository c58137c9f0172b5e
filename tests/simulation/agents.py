"""The agent under test: a tool for every combination of effect, key, reconcile and cost."""

from functools import cache
from itertools import product

from tailrace import Agent, Tool, ToolContext, tool

TIMEOUT = 3.0


def _remote(effect, keyed=False, reconciled=False, paid=False):
    async def body(ctx: ToolContext, item: str) -> str:
        return await ctx.deps.world.receiver.serve(made, ctx, item)

    async def permit(ctx: ToolContext) -> bool:
        return not ctx.deps.world.dice.fault("authorize refuses")

    async def look_up(ctx: ToolContext) -> str | None:
        return await ctx.deps.world.receiver.look_up(ctx.idempotency_key)

    name = effect + "_keyed" * keyed + "_reconciled" * reconciled + "_paid" * paid
    options = {"key": lambda item: item} if keyed else {}
    if paid:
        options |= {"cost": "0.02", "concurrency": 2}
    retries = 0 if effect == "irreversible" else 1
    made = Tool(body, name=name, effect=effect, timeout=TIMEOUT, retries=retries, **options)
    if effect != "read":
        made.authorize(permit)
    if reconciled:
        made.reconcile(look_up)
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


@cache
def agent_with(*writes):
    return Agent(
        "worker",
        tools=[*READS, *writes],
        output=int,
        version="1",
        max_steps=4,
        max_calls_per_turn=3,
        max_repairs=1,
        max_model_attempts=3,
    )
