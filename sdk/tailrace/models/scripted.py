"""A model that follows a script, to test and show an agent with no key and no network."""

import asyncio
import pkgutil
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from msgspec.json import encode

from tailrace.errors import ConfigError
from tailrace.models.pricing import Metered, Rates
from tailrace.ports import CallFailed, Capabilities, Completion, ModelRequest
from tailrace_schemas.conversation import Message, Reply, ToolCall, Usage, UserMessage
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.money import NANOS_PER_USD

if TYPE_CHECKING:
    from pydantic import BaseModel

    from tailrace.config import ModelConfig, Price

_CHARACTERS_PER_TOKEN = 4
_PIECES = re.compile(r"\S+\s*|\s+")
_INPUT_RATE = 3 * NANOS_PER_USD
_DEFAULT_RATES = Rates(_INPUT_RATE, 15 * NANOS_PER_USD, _INPUT_RATE, _INPUT_RATE, _INPUT_RATE)


@dataclass(frozen=True, slots=True)
class Call:
    tool: str
    arguments: str


type Turn = str | BaseModel | dict[str, Any] | Call | Sequence[Call] | Reply | BaseException
type Script = Sequence[Turn] | Callable[[ModelRequest], Turn | Awaitable[Turn]]


def call(tool: str, /, **arguments: object) -> Call:
    """A turn, or part of one, in which the model calls a tool."""
    return Call(tool, _json(arguments))


class ScriptedModel:
    """Answers from a list of turns, or from a function of the request.

    It keeps no position: a list's turn is chosen by the number of replies in the request, so one
    model serves concurrent runs, and a run that is resumed in another process.
    """

    def __init__(
        self,
        script: Script,
        *,
        price: "Price | None" = None,
        name: str = "scripted",
        max_output_tokens: int = 1024,
        timeout: float = 600,
        capabilities: Capabilities | None = None,
        provider: str = "scripted",
    ) -> None:
        if not _is_script(script):
            raise ConfigError(
                f"A script is a list of turns or a function, not {type(script).__name__}."
            )
        self.script = script
        self.name = name
        self.timeout = timeout
        self.provider = provider
        self.capabilities = replace(
            capabilities or Capabilities(vision=True, documents=True),
            max_output_tokens=max_output_tokens,
        )
        self.rates = Rates.of(price) if price else _DEFAULT_RATES

    def prepare(self, request: ModelRequest) -> "_ScriptedCall":
        tally: _Tally | None = request.memo.get("scripted")
        if tally is None:
            tools = sum(len(tool.description) + len(str(tool.parameters)) for tool in request.tools)
            tally = request.memo["scripted"] = _Tally(_tokens(len(request.instructions) + tools))
        for message in request.messages[tally.messages :]:
            tally.tokens += _tokens(_length(message))
            tally.replies += isinstance(message, Reply)
        tally.messages = len(request.messages)
        most = self.capabilities.max_output_tokens
        cap = min(request.max_output_tokens or most, most)
        return _ScriptedCall(self, request, tally.messages, tally.replies, tally.tokens, cap)

    async def aclose(self) -> None:
        """It holds nothing."""


def build(alias: str, config: "ModelConfig") -> ScriptedModel:
    from tailrace.models.capabilities import capabilities_of

    fix = 'Write it as "module:name", naming a list of turns or a function.'
    try:
        script = pkgutil.resolve_name(config.model)
    except (ImportError, AttributeError, ValueError) as error:
        missing = error.name if isinstance(error, ImportError) else None
        if missing and not re.match(rf"{re.escape(missing)}\b", config.model):
            fix = f"The name is right, but {config.model} imports that."
        raise ConfigError(f"models.{alias}.model: {error}. {fix}") from error
    if not _is_script(script):
        raise ConfigError(f"models.{alias}.model: {config.model!r} is not a script. {fix}")
    return ScriptedModel(
        script,
        price=config.price,
        max_output_tokens=config.max_output_tokens,
        timeout=config.timeout,
        capabilities=capabilities_of(config, None),
        provider=f"scripted:{config.model}",
    )


@dataclass(slots=True)
class _Tally:
    tokens: int
    messages: int = 0
    replies: int = 0


@dataclass(frozen=True, slots=True)
class _ScriptedCall:
    model: ScriptedModel
    request: ModelRequest
    length: int
    position: int
    input_tokens: int
    cap: int

    @property
    def bound(self) -> int:
        return self.model.rates.bound(self.input_tokens, self.cap)

    @property
    def likely_cost(self) -> int:
        return self.bound

    @property
    def body(self) -> bytes:
        request = self.request
        return encode(
            {
                "instructions": request.instructions,
                "messages": request.messages[: self.length],
                "tools": request.tools,
                "output_schema": request.output_schema,
                "max_output_tokens": self.cap,
            }
        )

    async def send(self, on_text: Callable[[str], None] | None = None) -> Completion:
        window = self.model.capabilities.context_window
        if window is not None and self.input_tokens > window:
            raise CallFailed(
                f"The prompt has {self.input_tokens} tokens, and the window holds {window}.",
                code=ErrorCode.CONTEXT_OVERFLOW,
                maybe_billed=False,
            )
        reply = _reply(await self._turn(), self.position)
        if on_text is not None:
            for piece in _PIECES.findall(reply.text):
                on_text(piece)
                await asyncio.sleep(0)  # As over a network, other tasks run between pieces.
        # A script is never cut short, so its usage is what keeps to the bound.
        output_tokens = min(_tokens(_length(reply)), self.cap)
        usage = Usage(self.input_tokens, output_tokens)
        return Completion(reply, usage, self.model.rates.cost(Metered(usage)))

    async def _turn(self) -> Turn:
        script = self.model.script
        if callable(script):
            turn = script(self.request)
            return await turn if isawaitable(turn) else turn
        if self.position >= len(script):
            raise CallFailed(
                f"The run asked for turn {self.position + 1} of a script that has {len(script)}.",
                code=ErrorCode.MODEL_REJECTED,
                maybe_billed=False,
            )
        return script[self.position]


def _is_script(value: object) -> bool:
    return callable(value) or isinstance(value, list | tuple)


def _reply(turn: Turn, position: int) -> Reply:
    match turn:
        case str():
            return Reply("end", turn)
        case Reply():
            return turn
        case BaseException():
            # Every run raises this one object, whose traceback would otherwise grow for ever.
            raise turn.with_traceback(None)
        case Call():
            return _reply([turn], position)
        case [Call(), *_]:
            calls = (
                ToolCall(f"call_{position + 1}_{number}", each.tool, each.arguments)
                for number, each in enumerate(turn, 1)
            )
            return Reply("tool_calls", calls=tuple(calls))
        case _:
            return Reply("end", _json(turn))


def _json(value: object) -> str:
    from pydantic_core import to_json

    return to_json(value).decode()


def _length(message: Message) -> int:
    if isinstance(message, Reply):
        return len(message.text) + sum(len(c.name) + len(c.arguments) for c in message.calls)
    return len(message.text if isinstance(message, UserMessage) else message.content)


def _tokens(characters: int) -> int:
    return characters // _CHARACTERS_PER_TOKEN + 1
