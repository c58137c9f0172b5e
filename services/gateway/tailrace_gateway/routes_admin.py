"""HTTP: agents, durable consumers and the stop switch."""

from msgspec import Struct

from tailrace.errors import NotFound, RequestError
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.api import AgentList, Consumer, ConsumerList, NewConsumer, Switch, SwitchList

_MAX_REASON = 500


class SwitchScope(Struct, forbid_unknown_fields=True):
    tenant: str | None = None
    agent: str | None = None


async def agents(call: Call) -> AgentList:
    """The agents that this credential may start, with their schemas."""
    await call.gateway.catalogue.refresh()
    usable = call.gateway.catalogue.usable_by(call.tenant)
    return AgentList([agent for agent in usable if call.caller.may_start(agent.name)])


async def consumers(call: Call) -> ConsumerList:
    """The tenant's durable consumers."""
    return ConsumerList(await call.gateway.consumers.all(call.tenant))


async def add_consumer(call: Call) -> Consumer:
    """Make a durable NATS consumer, which gets every retained and future result."""
    return await call.gateway.consumers.add(call.tenant, call.path("name"), call.body)


async def remove_consumer(call: Call) -> None:
    """Remove a durable consumer."""
    await call.gateway.consumers.remove(call.tenant, call.path("name"))


async def switches(call: Call) -> SwitchList:
    """The stop switches that are on."""
    await call.gateway.switches.refresh()
    return SwitchList(call.gateway.switches.items)


async def stop(call: Call) -> SwitchList:
    """Stop a tenant, an agent or everything: runs finish the step in flight and wait."""
    switch: Switch = call.body
    gateway = call.gateway
    await gateway.catalogue.refresh()
    # A switch that matched nothing would leave the operator believing that all had stopped.
    if switch.tenant is not None:
        gateway.roster.named(switch.tenant)
    if switch.agent is not None and not gateway.catalogue.has(switch.agent):
        raise NotFound(f"There is no agent named {switch.agent[:64]!r}.")
    if len(switch.reason) > _MAX_REASON:
        raise RequestError(f"The reason is longer than {_MAX_REASON} characters.")
    await gateway.switches.change(lambda on: [*_without(on, switch), switch])
    return SwitchList(gateway.switches.items)


async def resume(call: Call) -> SwitchList:
    """Turn off the switch with exactly this tenant and agent."""
    await call.gateway.switches.change(lambda on: _without(on, call.query))
    return SwitchList(call.gateway.switches.items)


def _without(on: list[Switch], scope: Switch | SwitchScope) -> list[Switch]:
    return [each for each in on if (each.tenant, each.agent) != (scope.tenant, scope.agent)]


ROUTES = [
    Route("GET", "/v1/agents", agents, AgentList, scope="agents:read", users=True),
    Route("GET", "/v1/consumers", consumers, ConsumerList, scope="consumers:read"),
    Route(
        "PUT",
        "/v1/consumers/{name}",
        add_consumer,
        Consumer,
        body=NewConsumer,
        scope="consumers:write",
    ),
    Route("DELETE", "/v1/consumers/{name}", remove_consumer, status=204, scope="consumers:write"),
    Route("GET", "/v1/switches", switches, SwitchList, operator_only=True),
    Route(
        "POST", "/v1/switches", stop, SwitchList, body=Switch, operator_only=True, audit="urgent"
    ),
    Route("DELETE", "/v1/switches", resume, SwitchList, query=SwitchScope, operator_only=True),
]
