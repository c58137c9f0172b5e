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
import base64
import inspect
import itertools
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256

from aiohttp import web

from tests.support.fake_metering import (
    BYTES_PER_TOKEN,
    CACHE_PRICE,
    PRICE,
    Bill,
    Medium,
    PromptCache,
    count_prefixes,
)

TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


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
class Cut:
    """Bill the turn, and end its response cleanly just short of the end, or with an error."""

    turn: object = "Lost on the way."
    error: HttpError | None = None


@dataclass
class Paced:
    """A stream awaits `wait()` after each piece of its text."""

    turn: object
    wait: Callable[[], Awaitable]


@dataclass
class Verbatim:
    """Exactly this response. It is not billed."""

    body: bytes | dict | list
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    piece_bytes: int | None = None


@dataclass
class Said:
    role: str
    """`user`, `assistant` or `tool`."""
    text: str
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    media: list[Medium] = field(default_factory=list)


@dataclass
class Conversation:
    instructions: str
    messages: list[Said]
    tools: list[str]
    output_schema: dict | None
    cap: int | None
    definitions: list = field(default_factory=list)
    """The tools as they were sent."""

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

    @property
    def media(self):
        return [medium for said in self.messages for medium in said.media]


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    """With names in lower case."""
    body: dict
    conversation: Conversation | None = None
    """None if the request was rejected."""
    raw: bytes = b""
    streamed: bool = False
    peer: tuple | None = None
    prefixes: list = field(default_factory=list)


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


def pieces(text, size=5):
    return [text[start : start + size] for start in range(0, len(text), size)]


def read_media(media_type, encoded):
    try:
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise Rejected("The media is not base64.") from None
    try:
        return Medium.of(media_type, data)
    except ValueError as error:
        raise Rejected(str(error)) from None


class FakeProvider:
    """A subclass gives `api`, `prefix`, `path`, `read`, `write`, `write_error` and `events`.

    With `caching` it keeps a prompt cache and bills it at CACHE_PRICE. With `context_window` it
    refuses a longer prompt in the provider's words.
    """

    stream_type = "text/event-stream"
    after_the_end = 0
    """How many events follow the one that finishes a stream."""

    def __init__(
        self,
        script,
        *,
        api_key=None,
        port=0,
        structured_output=True,
        caching=False,
        context_window=None,
    ):
        self.script = script
        self.api_key = api_key
        self.port = port
        self.structured_output = structured_output
        self.cache = PromptCache() if caching else None
        self.context_window = context_window
        self.requests = []
        self.rejections = []
        """Why each malformed request was refused. A correct client leaves it empty."""
        self.bill = Bill()
        self._ids = itertools.count(1)

    async def __aenter__(self):
        app = web.Application(client_max_size=32 << 20)
        self.add_routes(app.router)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]
        self.base_url = f"http://127.0.0.1:{self.port}{self.prefix}"
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()

    def add_routes(self, router):
        router.add_post(self.prefix + self.path, self._handle)

    def config(self, **changes):
        """The `[models.ALIAS]` table that reaches this server."""
        price = PRICE | CACHE_PRICE if self.cache else PRICE
        table = {"api": self.api, "model": "fake", "base_url": self.base_url, "price": price}
        if self.context_window:
            table["capabilities"] = {"context_window": self.context_window}
        return table | {"max_output_tokens": 1024} | changes

    def environment(self, folder):
        """The variables from which a client gets its credentials for this server."""
        return {}

    def new_id(self, prefix):
        return f"{prefix}{next(self._ids)}"

    def sign(self, *signed):
        """A signature that no other fake accepts."""
        return sha256(json.dumps([self.port, *signed], sort_keys=True).encode()).hexdigest()

    def authenticate(self, received):
        if self.api_key:
            given = received.headers.get("authorization")
            require(given == f"Bearer {self.api_key}", f"Incorrect API key: {given}", 401)

    def wants_stream(self, received):
        return received.body.get("stream") is True

    def frame(self, event):
        named = f"event: {event['type']}\n" if "type" in event else ""
        return f"{named}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()

    def frame_error(self, error):
        return self.frame(self.write_error(error))

    def image_tokens(self, width, height):
        return int(-(-width // 32) * -(-height // 32) * 1.2)

    def use_cache(self, received):
        """The tokens read from the cache, and those written to it."""
        return self.cache.use(received.body.get("prompt_cache_key"), received.prefixes)[0], 0

    async def _handle(self, request):
        try:
            received = self._admit(request, await request.read())
        except Rejected as rejected:
            self.rejections.append(rejected.error.message)
            return self._error(rejected.error)

        conversation = received.conversation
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
            case Verbatim():
                return await _verbatim(request, turn)
        inner = turn.turn if isinstance(turn, Drop | Cut | Paced) else turn
        body = self._answer(inner, received)
        if isinstance(turn, Drop) and not turn.mid_body:
            _hang_up(request)
        if received.streamed:
            return await self._stream(request, self.events(body, received.body), turn)
        encoded = json.dumps(body, ensure_ascii=False).encode()
        match turn:
            case Drop():
                response = web.StreamResponse(headers={"Content-Length": str(len(encoded))})
                await response.prepare(request)
                await response.write(encoded[: len(encoded) // 2])
                _hang_up(request)
            case Cut(error=None):
                encoded = encoded[:-1]
            case Cut(error=error):
                encoded = json.dumps(self.write_error(error)).encode()
        return web.Response(body=encoded, content_type="application/json")

    async def _stream(self, request, events, turn):
        """`events` are pairs of an event and whether it holds answer text."""
        if isinstance(turn, Cut | Drop):
            events = events[: -1 - self.after_the_end]
        response = web.StreamResponse(headers={"Content-Type": self.stream_type})
        await response.prepare(request)
        with suppress(ConnectionError):  # The client may have left.
            for event, has_text in events:
                await response.write(self.frame(event))
                if has_text and isinstance(turn, Paced):
                    await turn.wait()
            if isinstance(turn, Drop):
                _hang_up(request)
            if isinstance(turn, Cut) and turn.error:
                await response.write(self.frame_error(turn.error))
            await response.write_eof()
        return response

    def _admit(self, request, raw):
        headers = {name.lower(): value for name, value in request.headers.items()}
        try:
            received = Received(request.raw_path, headers, json.loads(raw), raw=raw)
        except ValueError as error:
            raise Rejected(f"The body is not JSON: {error}") from None
        self.requests.append(received)
        self.authenticate(received)
        require(request.content_type == "application/json", "Content-Type must be JSON.", 415)
        received.streamed = self.wants_stream(received)
        received.peer = request.transport and request.transport.get_extra_info("peername")
        conversation = self.read(received)
        received.prefixes = count_prefixes(conversation, self.image_tokens)
        tokens = received.prefixes[-1][1]
        if self.context_window and tokens > self.context_window:
            raise Rejected(self.too_long.format(tokens=tokens, window=self.context_window))
        received.conversation = conversation
        return received

    def _error(self, error):
        body = self.write_error(error)
        return web.json_response(body, status=error.status, headers=error.headers)

    def _answer(self, turn, received):
        answer, cap = _long_form(turn), received.conversation.cap
        written = answer.text + (answer.thinking or "") + "".join(map(repr, answer.calls))
        input_tokens = received.prefixes[-1][1]
        output_tokens = len(written.encode()) // BYTES_PER_TOKEN + 1
        truncated = cap is not None and output_tokens > cap
        if truncated:
            output_tokens = cap
            answer = replace(answer, text=answer.text[: output_tokens * BYTES_PER_TOKEN])
        if self.cache:
            read, write = self.use_cache(received)
            answer = replace(answer, cache_read_tokens=read, cache_write_tokens=write)
        assert answer.cache_read_tokens + answer.cache_write_tokens <= input_tokens
        self.bill.calls += 1
        self.bill.input_tokens += input_tokens
        self.bill.output_tokens += output_tokens
        self.bill.cache_read_tokens += answer.cache_read_tokens
        self.bill.cache_write_tokens += answer.cache_write_tokens
        body = self.write(answer, received.body, input_tokens, output_tokens, truncated)
        if not answer.report_usage:
            body = {key: value for key, value in body.items() if not key.startswith("usage")}
        return body


async def _verbatim(request, turn):
    body, headers = turn.body, turn.headers
    if not isinstance(body, bytes):
        body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"} | headers
    if turn.piece_bytes is None:
        return web.Response(body=body, status=turn.status, headers=headers)
    response = web.StreamResponse(status=turn.status, headers=headers)
    await response.prepare(request)
    with suppress(ConnectionError):
        for piece in pieces(body, turn.piece_bytes):
            await response.write(piece)
            await asyncio.sleep(0)
    return response


def _hang_up(request):
    if request.transport:
        request.transport.close()
    raise asyncio.CancelledError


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
