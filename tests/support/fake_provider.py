"""What the fake providers share: a script, a record of requests, and a bill of their own.

    def script(conversation):
        return call("find_order", order_id="A1") if conversation.turn == 0 else "Shipped."

    async with FakeOpenAI(script) as fake:  # or a list of turns, indexed by `conversation.turn`
        config = fake.config()  # a [models.ALIAS] table; or just use `fake.base_url`
        ...
        assert spent == fake.bill.nanos

Nothing here imports Tailrace, so the bill is an independent witness.
"""

import asyncio
import inspect
import itertools
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
PRICE = {"input": "3.00", "output": "15.00"}
BYTES_PER_TOKEN = 4


@dataclass
class Call:
    tool: str
    arguments: dict | str
    """A string is sent as it is, where the API lets a model write broken JSON."""
    id: str | None = None


def call(tool, /, **arguments):
    return Call(tool, arguments)


@dataclass
class Answer:
    """The long form of a turn. Short forms: a str, a dict (as JSON), a Call, a list of Calls."""

    text: str = ""
    calls: list[Call] = field(default_factory=list)
    thinking: str | None = None
    """Signed reasoning, which must come back untouched."""
    stop: str | None = None
    """A stop reason in the provider's own words, in place of the natural one."""
    refused: bool = False
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    report_usage: bool = True


@dataclass
class HttpError:
    """An error in the provider's format. It is not billed."""

    status: int
    message: str = "Scripted failure."
    headers: dict[str, str] = field(default_factory=dict)
    quota: bool = False


@dataclass
class Delay:
    seconds: float
    turn: object


@dataclass
class Drop:
    """Bill the turn, then close the connection: at once, or half way through the body."""

    turn: object = "Lost on the way."
    mid_body: bool = False


@dataclass
class Verbatim:
    """Exactly this response. It is not billed."""

    body: bytes | dict | list
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Said:
    role: str
    """`user`, `assistant` or `tool`."""
    text: str
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None


@dataclass
class Conversation:
    instructions: str
    messages: list[Said]
    tools: list[str]
    output_schema: dict | None
    cap: int | None

    @property
    def turn(self):
        """How many times the model has spoken."""
        return sum(said.role == "assistant" for said in self.messages)

    @property
    def prompt(self):
        return self.messages[0].text

    @property
    def results(self):
        return [said.text for said in self.messages if said.role == "tool"]


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    """With names in lower case."""
    body: dict
    conversation: Conversation | None = None
    """None if the request was rejected."""


@dataclass
class Bill:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def nanos(self):
        """Nanodollars, at PRICE."""
        return self.input_tokens * 3_000 + self.output_tokens * 15_000


class Rejected(Exception):
    def __init__(self, message, status=400):
        self.error = HttpError(status, message)


def require(condition, message, status=400):
    if not condition:
        raise Rejected(message, status)


@contextmanager
def rejecting_as(field_name):
    try:
        yield
    except Rejected as rejected:
        raise Rejected(f"{field_name}: {rejected.error.message}") from None


def require_keys(value, required, optional=()):
    require(isinstance(value, dict), f"Expected an object with {sorted(required)}.")
    require(not (missing := {*required} - {*value}), f"Field required: {sorted(missing)}")
    require(not (extra := {*value} - {*required, *optional}), f"Unknown field: {sorted(extra)}")


def subschemas(schema):
    """A schema and all those written inside it."""
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        inner += schema.get(keyword, [])
    inner += [schema.get("items"), schema.get("additionalProperties")]
    for each in inner:
        if isinstance(each, dict):
            yield from subschemas(each)


class FakeProvider:
    """A subclass gives `api`, `prefix`, `path`, and `read`, `write` and `write_error`."""

    def __init__(self, script, *, api_key=None, port=0, structured_output=True):
        self.script = script
        self.api_key = api_key
        self.port = port
        self.structured_output = structured_output
        self.requests = []
        self.rejections = []
        """Why each malformed request was refused. A correct client leaves it empty."""
        self.bill = Bill()
        self._ids = itertools.count(1)

    async def __aenter__(self):
        app = web.Application(client_max_size=32 << 20)
        app.router.add_post(self.prefix + self.path, self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]
        self.base_url = f"http://127.0.0.1:{self.port}{self.prefix}"
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()

    def config(self, **changes):
        """The `[models.ALIAS]` table that reaches this server."""
        table = {"api": self.api, "model": "fake", "base_url": self.base_url, "price": PRICE}
        return table | {"max_output_tokens": 1024} | changes

    def new_id(self, prefix):
        return f"{prefix}{next(self._ids)}"

    async def _handle(self, request):
        raw = await request.read()
        try:
            conversation = self._admit(request, raw)
        except Rejected as rejected:
            self.rejections.append(rejected.error.message)
            return self._error(rejected.error)

        turn = (
            self.script(conversation) if callable(self.script) else self.script[conversation.turn]
        )
        if inspect.isawaitable(turn):
            turn = await turn
        while isinstance(turn, Delay):
            await asyncio.sleep(turn.seconds)
            turn = turn.turn

        match turn:
            case HttpError():
                return self._error(turn)
            case Verbatim(body, status, headers):
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                return web.Response(body=body, status=status, headers=headers)
            case Drop():
                body = json.dumps(self._answer(turn.turn, conversation, raw)).encode()
                if turn.mid_body:
                    response = web.StreamResponse(headers={"Content-Length": str(len(body))})
                    await response.prepare(request)
                    await response.write(body[: len(body) // 2])
                if request.transport:
                    request.transport.close()
                raise asyncio.CancelledError
        return web.json_response(self._answer(turn, conversation, raw))

    def _admit(self, request, raw):
        headers = {name.lower(): value for name, value in request.headers.items()}
        try:
            received = Received(request.path_qs, headers, json.loads(raw))
        except ValueError as error:
            raise Rejected(f"The body is not JSON: {error}") from None
        self.requests.append(received)
        if self.api_key:
            given = headers.get("authorization")
            require(given == f"Bearer {self.api_key}", f"Incorrect API key: {given}", 401)
        require(request.content_type == "application/json", "Content-Type must be JSON.", 415)
        received.conversation = self.read(received)
        return received.conversation

    def _error(self, error):
        body = self.write_error(error)
        return web.json_response(body, status=error.status, headers=error.headers)

    def _answer(self, turn, conversation, raw):
        answer = _long_form(turn)
        written = answer.text + (answer.thinking or "") + "".join(map(repr, answer.calls))
        input_tokens = len(raw) // BYTES_PER_TOKEN + 1
        output_tokens = len(written.encode()) // BYTES_PER_TOKEN + 1
        truncated = conversation.cap is not None and output_tokens > conversation.cap
        if truncated:
            output_tokens = conversation.cap
            answer = Answer(
                **vars(answer) | {"text": answer.text[: output_tokens * BYTES_PER_TOKEN]}
            )
        assert answer.cache_read_tokens + answer.cache_write_tokens <= input_tokens
        self.bill.calls += 1
        self.bill.input_tokens += input_tokens
        self.bill.output_tokens += output_tokens
        body = self.write(answer, json.loads(raw), input_tokens, output_tokens, truncated)
        if not answer.report_usage:
            del body["usage"]
        return body


def _long_form(turn):
    match turn:
        case Answer():
            return turn
        case str():
            return Answer(turn)
        case dict():
            return Answer(json.dumps(turn))
        case Call():
            return Answer(calls=[turn])
        case _:
            return Answer(calls=list(turn))
