"""One tool under Tailrace, over MCP, and under other frameworks; and theirs under Tailrace."""

import asyncio
import json
import sys
from datetime import date

import httpx2
import pydantic_ai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core import tools as langchain
from mcp import Client, StdioServerParameters
from pydantic_ai import messages
from pydantic_ai.models.function import FunctionModel

from tailrace import ConfigError, OutcomeUnknown, ToolContext, tool
from tailrace.config import GatewayConfig
from tailrace.mcp.serving import http_app, mcp_server
from tailrace.models.scripted import call
from tailrace.portable import SchemaTool, contract
from tailrace.portable.langchain import from_langchain, to_langchain
from tailrace.portable.pydantic_ai import from_pydantic_ai, to_pydantic_ai
from tailrace.shapes import Misfit
from tailrace_cli.dev.ports import free_port
from tailrace_gateway.web import serving
from tests.kit.probe import Probe
from tests.mcp_tools import shop
from tests.mcp_tools.servers import pinned

INVALID = "Not run, because the arguments are invalid: cents: Field required"
CASES = [
    ({"order": "A1", "cents": 5}, "ok", '{"order":"A1","cents":5}'),
    ({"order": "A1"}, "invalid", INVALID),
    ({"order": "A1", "cents": 9000}, "denied", "Denied: this call is not authorized."),
    ({"order": "gone", "cents": 5}, "failed", "There is no such order."),
    ({"order": "busy", "cents": 5}, "retryable", "The bank is busy."),
    ({"order": "broken", "cents": 5}, "unknown", "The tool failed with KeyError."),
]


async def under_tailrace(given, arguments, **options):
    probe = Probe(call(given.name, **arguments))
    try:
        await probe.use(given, **options)
    except OutcomeUnknown:
        return "unknown", None
    return probe.outcomes[-1], probe.told[0]


async def test_over_mcp_to_the_official_client():
    async with Client(StdioServerParameters(command=sys.executable, args=[shop.__file__])) as mcp:
        (listed,) = (await mcp.list_tools()).tools
        assert listed.input_schema == shop.refund.spec.parameters
        assert listed.meta["tailrace/contract"]["effect"] == "write"
        for arguments, outcome, text in CASES:
            result = await mcp.call_tool("refund", arguments)
            error = result.meta["tailrace/error"] if result.is_error else {"code": "ok"}
            assert (error["code"], result.content[0].text) == (outcome, text)
            assert error.get("retry_after") == (7 if outcome == "retryable" else None)
            assert result.structured_content == (arguments if outcome == "ok" else None)


async def test_under_tailrace_directly_and_through_mcp(tmp_path):
    @tool(effect="read")
    def whoami(ctx: ToolContext[None]) -> list[str | None]:
        return [ctx.tenant, ctx.user]

    tokens = {"local": "l" * 16, "acme": "a" * 16}
    url = f"http://127.0.0.1:{(port := free_port())}/"

    def through_mcp(token):
        options = {"retries": 0, "reviewed": True, "send_user": True, "lock": tmp_path / "lock"}
        headers = {"Authorization": f"Bearer {token}"}
        return asyncio.to_thread(pinned, "shop", url, headers=headers, **options)

    async with serving(http_app([shop.refund, whoami], token=tokens), GatewayConfig(port=port)):
        remote = await through_mcp(tokens["local"])
        for arguments, outcome, text in CASES:
            expected = outcome, None if outcome == "unknown" else text
            assert await under_tailrace(shop.refund, arguments) == expected
            found = await under_tailrace(remote["refund"], arguments)
            if outcome == "invalid":  # It is caught before it is sent, in the schema's words.
                assert found[0] == outcome and "cents" in found[1]
            else:  # The borrower's own rules denied nothing, so it says that the call failed.
                assert found == (("failed", text) if outcome == "denied" else expected)

        assert await under_tailrace(remote["whoami"], {}, user="ann") == ("ok", '["local","ann"]')
        posing = await under_tailrace(remote["whoami"], {}, tenant="acme")
        assert posing == ("failed", "This token is local's, and no other's.")
        with pytest.raises(ConfigError, match="401"):
            await through_mcp("x" * 16)
        async with httpx2.AsyncClient() as http:
            assert (await http.post(url, json={})).status_code == 401


@pytest.mark.parametrize(("arguments", "outcome", "text"), CASES)
async def test_under_pydantic_ai(arguments, outcome, text):
    told = []

    def model(history, _):
        if len(history) == 1:
            return messages.ModelResponse([messages.ToolCallPart("refund", arguments)])
        told.extend(history[-1].parts)
        return messages.ModelResponse([messages.TextPart("done")])

    agent = pydantic_ai.Agent(FunctionModel(model), tools=[to_pydantic_ai(shop.refund)])
    if outcome == "unknown":
        with pytest.raises(OutcomeUnknown, match=text):
            await agent.run("go")
        return
    await agent.run("go")
    (part,) = told
    assert part.content == (json.loads(text) if outcome == "ok" else text)
    kinds = {"ok": "success", "denied": "failed", "failed": "failed"}
    assert getattr(part, "outcome", "retried") == kinds.get(outcome, "retried")


@pytest.mark.parametrize(("arguments", "outcome", "text"), CASES)
def test_under_langchain(arguments, outcome, text):
    lent = to_langchain(shop.refund)
    asked = {"type": "tool_call", "name": "refund", "args": arguments, "id": "1"}
    if outcome == "unknown":
        with pytest.raises(OutcomeUnknown, match=text):
            lent.invoke(asked)
        return
    answer = lent.invoke(asked)
    assert (answer.status, answer.content) == ("success" if outcome == "ok" else "error", text)


async def test_a_pydantic_ai_tool_in_tailrace():
    def weekday(ctx: pydantic_ai.RunContext[str], day: date) -> str:
        """Name a day."""
        if day.year < 2000:
            raise pydantic_ai.ModelRetry("Too early.")
        return f"{ctx.deps} {day:%A}"

    ours = from_pydantic_ai(weekday, effect="read")
    assert (ours.spec.description, ours.trusted) == ("Name a day.", False)
    assert await under_tailrace(ours, {"day": "2024-01-01"}, deps="On") == ("ok", "On Monday")
    assert await under_tailrace(ours, {"day": "1999-01-01"}) == ("failed", "Too early.")
    assert (await under_tailrace(ours, {}))[0] == "invalid"
    assert (await under_tailrace(from_pydantic_ai(weekday), {"day": "soon"}))[0] == "failed"
    asks = from_pydantic_ai(pydantic_ai.Tool(weekday, requires_approval=True))
    assert (await under_tailrace(asks, {"day": "2024-01-01"}))[0] == "denied"


async def test_a_langchain_tool_in_tailrace():
    @langchain.tool
    def weekday(day: date) -> str:
        """Name a day."""
        if day.year < 2000:
            raise langchain.ToolException("Too early.")
        return f"{day:%A}"

    ours = from_langchain(weekday)
    assert (ours.spec.description, ours.effect) == ("Name a day.", "write")
    assert await under_tailrace(ours, {"day": "2024-01-01"}) == ("ok", "Monday")
    assert await under_tailrace(ours, {"day": "1999-01-01"}) == ("failed", "Too early.")
    assert (await under_tailrace(ours, {"day": "soon"}))[0] == "failed"
    plain = from_langchain(langchain.Tool("shout", str.upper, "Shout."))
    (name,) = plain.spec.parameters["properties"]
    assert await under_tailrace(plain, {name: "hi"}) == ("ok", "HI")


async def test_what_only_a_run_can_enforce_is_not_lent():
    with pytest.raises(ConfigError, match="quarantines"):
        mcp_server([tool(lambda: "", name="mail", extract=int)])
    with pytest.raises(ConfigError, match="16 characters"):
        http_app([], token="")
    tools = [
        tool(lambda: 1, name="wipe", effect="irreversible"),
        tool(lambda: 1, name="pay", scopes=["pay"]),
    ]
    async with Client(mcp_server(tools, scopes=["other"])) as client:
        for name in ("wipe", "pay"):
            assert (await client.call_tool(name)).meta["tailrace/error"]["code"] == "denied"


def test_a_contract_is_json():
    exported = json.loads(json.dumps(contract(shop.refund)))
    assert exported["input_schema"]["properties"]["order"]["description"] == "Its id."
    assert exported["output_schema"]["required"] == ["order", "cents"]
    assert exported["errors"].keys() == {outcome for _, outcome, _ in CASES} - {"ok"}
    reading = contract(tool(lambda: 1, name="one", effect="read"))
    assert reading["output_schema"] is None and "unknown" not in reading["errors"]


def test_a_model_is_shown_a_plain_object_and_held_to_the_original():
    by = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("id", "url")]
    schema = {"$ref": "#/$defs/Find", "$defs": {"Find": {"type": "object", "oneOf": by}}}
    finder = SchemaTool(lambda ctx, arguments: None, "", schema, name="find")
    assert finder.spec.parameters.keys() == {"type", "properties", "$defs"}
    assert list(finder.spec.parameters["properties"]) == ["id", "url"]
    assert finder.parse_arguments('{"id": "1"}') == {"id": "1"}
    for text in ('{"id": "1", "url": "2"}', "[]", "{", '{"id": NaN}'):
        with pytest.raises(Misfit):
            finder.parse_arguments(text)


def test_a_schema_may_recur_but_not_multiply():
    tree = {"properties": {"children": {"items": {"$ref": "#"}}}}
    made = SchemaTool(lambda ctx, arguments: None, "", tree, name="tree")
    assert made.parse_arguments('{"children": [{}]}') == {"children": [{}]}
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(25)}
    schema = {"$ref": "#/$defs/0", "$defs": doubling | {"25": {}}}
    with pytest.raises(ConfigError, match="once its references are followed"):
        SchemaTool(lambda ctx, arguments: None, "", schema, name="doubling")


@pytest.mark.parametrize("keyword", ["allOf", "anyOf", "oneOf"])
@pytest.mark.parametrize(
    "holder", ["properties", "patternProperties", "additionalProperties", "items"]
)
def test_a_value_cannot_multiply_a_recursive_schema(holder, keyword):
    twice = {keyword: [{"$ref": "#/$defs/a"}] * 2}
    below = {holder: {"a": twice} if holder.endswith(("nProperties", "properties")) else twice}
    schema = {"properties": {"a": twice}, "$defs": {"a": below | {"type": ["object", "array"]}}}
    made = SchemaTool(lambda ctx, arguments: None, "", schema, name="tree")
    opening, closing = ("[", "]") if holder == "items" else ('{"a":', "}")
    with pytest.raises(Misfit, match="too deep"):
        made.parse_arguments('{"a":' + opening * 50 + "1" + closing * 50 + "}")


async def test_a_served_tool_has_no_scope_that_the_calling_run_lacks():
    @tool(effect="read", scopes=["payroll"])
    def salaries() -> str:
        return "Private."

    async with Client(mcp_server([salaries])) as client:
        for scopes, is_denied in [(["pay*"], False), (["orders"], True)]:
            result = await client.call_tool(
                "salaries", {}, meta={"tailrace/task": {"scopes": scopes}}
            )
            assert result.is_error == is_denied


WORDS = st.sampled_from(
    ["type", "object", "properties", "$ref", "$defs", "#", "#/$defs/a", "a", "anyOf", "default"]
)
JSON = st.recursive(
    WORDS | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
)


@given(st.dictionaries(WORDS, JSON, max_size=4))
def test_any_schema_gives_a_tool_or_a_clear_error(schema):
    try:
        made = SchemaTool(lambda ctx, arguments: None, "", schema, name="any")
        assert made.spec.parameters["type"] == "object"
        assert made.parse_arguments('{"a": 1}') == {"a": 1}
    except (ConfigError, Misfit) as error:
        assert str(error)
