"""An agent's A2A card, with a credential and without."""

import msgspec
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.types import a2a_pb2 as wire
from starlette.requests import Request
from starlette.responses import Response

from tailrace.a2a.parts import JSON, SCHEMAS, TEXT
from tailrace.errors import NotFound
from tailrace_gateway.attaching import media_types_of
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.restating import agent_named
from tailrace_gateway.routing import Call
from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode

_SCHEME = "token"
_UNDESCRIBED = "Ask for this card with a credential, or for the extended card."


def agent_meant(call: Call) -> str:
    """The one in the path; else the configured default; else the caller's only one."""
    gateway = call.gateway
    if name := _in_path(call.request) or gateway.bus.settings.gateway.default_agent:
        return name
    usable = {agent.name for agent in gateway.catalogue.usable_by(call.tenant)}
    if len(own := [name for name in usable if call.caller.may_start(name)]) != 1:
        message = "There is no default agent. Use /a2a/AGENT, or set gateway.default_agent."
        raise NotFound(message, code=ErrorCode.UNKNOWN_AGENT)
    return own[0]


def blank_card(gateway: Gateway, request: Request) -> wire.AgentCard:
    """Made from the request alone, so it does not even show whether there is such an agent."""
    name = _in_path(request)
    base = (gateway.bus.settings.gateway.url or str(request.base_url)).rstrip("/")
    url = f"{base}/a2a/{name}" if name else f"{base}/a2a"
    bearer = wire.HTTPAuthSecurityScheme(scheme="Bearer")
    return wire.AgentCard(
        name=name or "agent",
        description=_UNDESCRIBED,
        version="unknown",
        supported_interfaces=[
            wire.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=wire.AgentCapabilities(
            streaming=True, push_notifications=True, extended_agent_card=True
        ),
        security_schemes={_SCHEME: wire.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[wire.SecurityRequirement(schemes={_SCHEME: wire.StringList()})],
        default_input_modes=[TEXT, JSON],
        default_output_modes=[TEXT, JSON],
        skills=[wire.AgentSkill(id="task", name="task", description=_UNDESCRIBED, tags=["agent"])],
    )


async def card_for(call: Call) -> wire.AgentCard:
    agent = await agent_named(call, agent_meant(call))
    card = blank_card(call.gateway, call.request)
    card.name, card.version = agent.name, agent.version
    card.description = agent.description or f"The agent {agent.name}."
    [skill] = card.skills
    skill.id, skill.name, skill.description = agent.name, agent.name, card.description
    card.default_input_modes[:] = [TEXT if agent.input_schema is None else JSON]
    card.default_input_modes.extend(media_types_of(agent))
    card.default_output_modes[:] = [TEXT if agent.output_schema is None else JSON]
    schemas = {"input": agent.input_schema, "output": agent.output_schema}
    # As text, since protobuf's own JSON values keep no order of keys, and a model reads these.
    if typed := {k: msgspec.json.encode(v).decode() for k, v in schemas.items() if v is not None}:
        about = "The JSON Schemas of the input and the output, each as JSON text."
        card.capabilities.extensions.add(uri=SCHEMAS, description=about).params.update(typed)
    return card


def served(card: wire.AgentCard) -> Response:
    body = msgspec.json.encode(agent_card_to_dict(card))
    return Response(body, media_type=JSON, headers={"Cache-Control": "no-store"})


def _in_path(request: Request) -> str | None:
    name: str | None = request.path_params.get("agent")
    if name is not None and not names.AGENT.fullmatch(name):
        raise NotFound(f"No agent can be named {name[:80]!r}.", code=ErrorCode.UNKNOWN_AGENT)
    return name
