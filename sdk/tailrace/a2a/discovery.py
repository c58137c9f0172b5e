"""Reaching a peer under the egress policy, and reading its card."""

import logging
from collections.abc import Mapping
from typing import Any

import httpx2
import msgspec
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.types import a2a_pb2 as wire
from google.protobuf.json_format import MessageToDict
from yarl import URL

from tailrace.a2a.parts import SCHEMAS
from tailrace.a2a.peer import TEXT_SCHEMA
from tailrace.context import ToolContext
from tailrace.errors import ConfigError
from tailrace.guards.injection import injection_scanner
from tailrace.mcp.pins import Definition, Pinning
from tailrace.portable.schemas import Checker, holding
from tailrace.shapes import Misfit
from tailrace_schemas.cloudevent_json import decode
from tailrace_schemas.conversation import JsonSchema
from tailrace_schemas.errors import Invalid

logging.getLogger("a2a.client").setLevel(logging.ERROR)  # Else each call logs the whole card.

MAX_DESCRIPTION_CHARACTERS = 16_000

_CARD = "/.well-known/agent-card.json"
_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_OF_THE_CONNECTION = {"host", "connection", "content-length", "accept-encoding"}


class Link(httpx2.AsyncBaseTransport):
    """The library's requests are made by `ctx.fetch`, which has the policy and the limits."""

    def __init__(self, ctx: ToolContext[Any], headers: Mapping[str, str]) -> None:
        self._ctx = ctx
        self.http = httpx2.AsyncClient(transport=self, headers=headers, trust_env=False)
        self.status = 0
        """Of the latest request; 0 if it got no answer."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        self.status = 0
        answer = await self._ctx.fetch(
            str(request.url),
            method=request.method,
            headers={k: v for k, v in request.headers.items() if k not in _OF_THE_CONNECTION},
            body=await request.aread(),
            follow_redirects=request.url.path.endswith(".json"),
        )
        self.status = answer.status
        return httpx2.Response(answer.status, content=answer.body)

    async def discover(self, url: str) -> tuple[Client, Definition]:
        """Raises Misfit for a card that cannot be used."""
        where = URL(url)
        if not where.path.endswith(".json"):
            where = where.with_path(where.path.rstrip("/") + _CARD, keep_query=True)
        card = await A2ACardResolver(self.http, str(where), "").get_agent_card()
        client = self._client(card, where)
        if card.capabilities.extended_agent_card and self.http.headers.get("authorization"):
            card = await client.get_extended_agent_card(wire.GetExtendedAgentCardRequest())
        return client, _definition_in(card)

    def _client(self, card: wire.AgentCard, where: URL) -> Client:
        # The credential is for the origin that the developer named, wherever a card may point.
        usable = [
            each
            for each in card.supported_interfaces
            if each.protocol_binding in _BINDINGS and _is_beside(each.url, where)
        ]
        if not usable:
            raise Misfit("its card has no JSON-RPC or HTTP+JSON interface at the card's own origin")
        narrowed = wire.AgentCard(supported_interfaces=usable, capabilities=card.capabilities)
        config = ClientConfig(
            streaming=False,
            polling=True,
            httpx_client=self.http,
            supported_protocol_bindings=_BINDINGS,
        )
        return ClientFactory(config).create(narrowed)


async def survey(
    name: str, url: str, ctx: ToolContext[Any], headers: Mapping[str, str], work: Pinning
) -> Definition:
    link = Link(ctx, headers)
    try:
        _, found = await link.discover(url)
    except Exception as error:
        why = f"it answered {link.status}" if link.status >= 400 else str(error)[:300]
        raise ConfigError(f"The A2A peer {name!r} cannot be pinned: {why.rstrip('.')}.") from None
    text = msgspec.json.encode(found).replace(rb"\n", b" ")
    if signs := sorted({kind for *_, kind in injection_scanner().find(text)}):
        work.warnings.append(f"{name}'s card has signs of a prompt injection: {', '.join(signs)}.")
    return found


def _definition_in(card: wire.AgentCard) -> Definition:
    skills = [
        f"- {s.name}: {s.description}" for s in card.skills if s.description != card.description
    ]
    description = "\n".join([card.description, *skills])
    if len(description) > MAX_DESCRIPTION_CHARACTERS:
        raise Misfit(f"its description is over {MAX_DESCRIPTION_CHARACTERS:,} characters")
    typed = next((e.params for e in card.capabilities.extensions if e.uri == SCHEMAS), None)
    schemas = {} if typed is None else MessageToDict(typed)
    takes, gives = (_schema_in(schemas.get(which)) for which in ("input", "output"))
    return Definition(card.name[:128], description, takes or TEXT_SCHEMA, gives)


def _schema_in(text: object) -> JsonSchema | None:
    if text is None:
        return None
    try:
        schema: JsonSchema = decode(str(text).encode(), "a schema", shape=dict[str, Any])
    except Invalid as invalid:
        raise Misfit(invalid.info.message) from None
    Checker(holding("input", schema))
    return schema


def _is_beside(url: str, card: URL) -> bool:
    try:
        given = URL(url)
        return (given.scheme, given.host, given.port) == (card.scheme, card.host, card.port)
    except ValueError:
        return False
