"""A model behind HTTP: a dialect, a transport and a tariff."""

import logging
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import replace

from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.models.capabilities import capabilities_of, follows_schemas
from tailrace.models.dialect import SCHEMA, Dialect, Unfinished
from tailrace.models.endpoint import Endpoint
from tailrace.models.estimate import Estimate
from tailrace.models.failures import UNREADABLE, Complaint, failure, read_complaint
from tailrace.models.media import Attacher, Load, Part
from tailrace.models.pricing import Rates, Tariff
from tailrace.models.streaming import BrokenStream, StreamReader
from tailrace.models.transcript import Transcript
from tailrace.models.transport import Response, Transport
from tailrace.ports import CallFailed, Capabilities, Completion, ModelRequest
from tailrace_schemas.conversation import Media
from tailrace_schemas.errors import ErrorCode

log = logging.getLogger(__name__)

# No tokenizer makes more than a token of a byte. This covers what a provider adds unseen.
HIDDEN_TOKENS = 1000


@dataclass(slots=True)
class _Run:
    """What a model keeps in a run's memo."""

    transcript: Transcript
    estimate: Estimate = field(default_factory=Estimate)
    opening: bytes = b""
    """The request's JSON up to the first item of the history."""
    without: Set[str] = frozenset()
    """The features that the opening lacks."""
    made_for: tuple[int, int] | None = None
    """The opening's cap, and how many refusals were known."""


class HttpModel:
    def __init__(
        self, alias: str, config: ModelConfig, endpoint: Endpoint, dialect: Dialect
    ) -> None:
        self.name = config.model
        self.timeout = config.timeout
        self.provider = str(endpoint.url.origin())
        self._alias = alias
        self.config = config
        self._endpoint = endpoint
        self.dialect = dialect
        self._origin = f"{config.api}:{endpoint.url.host}:{config.model}"
        self._memo_key = f"model:{alias}"
        self.tariff = _find_tariff(alias, config, endpoint, dialect)
        self.transport = Transport(alias, endpoint, config.idle_timeout)
        self._never = frozenset(() if follows_schemas(config) else [SCHEMA])
        self._refused: frozenset[tuple[str, bytes]] = frozenset()

    @cached_property
    def capabilities(self) -> Capabilities:
        return capabilities_of(self.config, self._listed_window)

    def prepare(self, request: ModelRequest) -> "_HttpCall":
        run: _Run | None = request.memo.get(self._memo_key)
        if run is None:
            transcript = Transcript(self.dialect, request, self._origin, self.attach)
            run = request.memo[self._memo_key] = _Run(transcript)
        history = run.transcript.encode(request.messages)
        most = self.config.max_output_tokens
        cap = min(request.max_output_tokens or most, most)
        load, tariff = run.transcript.load, self.tariff()
        text = len(self.opening(run, request, cap)) + len(history) - load.size
        bound = tariff.bound(text + load.bound + HIDDEN_TOKENS, cap)
        return _HttpCall(
            self, run, request, len(request.messages), history, load, cap, tariff, bound
        )

    async def aclose(self) -> None:
        await self.transport.aclose()

    def opening(self, run: _Run, request: ModelRequest, cap: int) -> bytes:
        if run.made_for != (wanted := (cap, len(self._refused))):
            refused = {name for name, _ in self._refused if _use(name, request) in self._refused}
            run.without = self._never | refused
            settings = self.dialect.settings(request, cap, run.without)
            settings[self.dialect.history_field] = ()
            run.opening, run.made_for = encode(settings).removesuffix(b"]}"), wanted
        return run.opening

    async def complete(self, call: "_HttpCall") -> Completion:
        body, without = call.body, call.run.without
        return self._completion(call, without, await self.transport.post(body))

    async def stream(self, call: "_HttpCall", on_text: Callable[[str], None]) -> Completion:
        body, without = call.ending_in(self.dialect.stream_flags), call.run.without
        reader = StreamReader(self.dialect.assembler(), on_text)
        async with self.transport.stream(body) as response:
            if response.chunks is not None:
                try:
                    response.body = await reader.read(response.chunks, self._endpoint.framing)
                except BrokenStream as broken:
                    raise self._failure(call, without, response, broken.complaint) from None
        completion = self._completion(call, without, response)
        reader.pass_rest(completion.reply.text)
        return completion

    def _completion(self, call: "_HttpCall", without: Set[str], response: Response) -> Completion:
        if response.status != 200:
            said = read_complaint(response.body) or Complaint(
                response.body.decode(errors="replace")
            )
            raise self._failure(call, without, response, said)
        transcript = call.run.transcript
        try:
            reply, metered = self.dialect.read(response.body, call.cap, transcript.call_ids)
        except (Unfinished, *UNREADABLE) as error:
            said = read_complaint(response.body) or Complaint(f"The body is no reply. {error}")
            raise self._failure(call, without, response, said) from None
        if reply.native:
            reply = replace(reply, native={transcript.seal(): reply.native})
        if metered is None:
            return Completion(reply, None, call.bound)
        return Completion(reply, metered.usage, call.tariff.cost(metered))

    def _failure(
        self, call: "_HttpCall", without: Set[str], response: Response, said: Complaint
    ) -> CallFailed:
        message = self.transport.describe(f"answered HTTP {response.status}", said.message)
        failed = failure(message, response.status, response.headers, said)
        refused = failed.code is ErrorCode.MODEL_REJECTED and response.status in (400, 422)
        if refused and self._concede(call, without, said, message):
            return CallFailed(message, code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=False)
        return failed

    def _concede(self, call: "_HttpCall", without: Set[str], said: Complaint, message: str) -> bool:
        """If the server refused a feature that we can do without, leave it out from now on."""
        request, settings = call.request, self.dialect.settings
        sent = encode(settings(request, call.cap, without))
        for each in self.dialect.negotiable:
            plainer = encode(settings(request, call.cap, {*without, each.feature}))
            if plainer != sent and each.refusal.search(said.message):
                if (use := _use(each.feature, request)) not in self._refused:
                    log.warning("%s Later requests will do without %s.", message, each.feature)
                    self._refused |= {use}
                return True
        return False

    def attach(self, media: Media) -> tuple[Part, Load]:
        window = self._listed_window or self.capabilities.context_window
        return Attacher(self._alias, self.name, self.capabilities, window).attach(media)

    @cached_property
    def _listed_window(self) -> int | None:
        from tailrace.models.price_list import context_window

        return context_window(self.name, str(self._endpoint.url), self._endpoint.vendor)


class _HttpCall(Struct):
    model: HttpModel
    run: _Run
    request: ModelRequest
    length: int
    history: bytes
    load: Load
    cap: int
    tariff: Tariff
    bound: int

    @property
    def input_tokens(self) -> int:
        return self.run.estimate.of(self.request, self.length) + self.load.estimate

    @property
    def likely_cost(self) -> int:
        return self.tariff.bound(self.input_tokens, self.cap)

    @property
    def body(self) -> bytes:
        return self.ending_in(b"")

    def ending_in(self, fields: bytes) -> bytes:
        opening = self.model.opening(self.run, self.request, self.cap)
        return b"".join((opening, self.history, b"]", fields, b"}"))

    async def send(self, on_text: Callable[[str], None] | None = None) -> Completion:
        if on_text is None:
            return await self.model.complete(self)
        return await self.model.stream(self, on_text)


def _use(feature: str, request: ModelRequest) -> tuple[str, bytes]:
    """A server that refuses one agent's schema may take another's."""
    return feature, encode(request.output_schema) if feature == SCHEMA else b""


def _find_tariff(
    alias: str, config: ModelConfig, endpoint: Endpoint, dialect: Dialect
) -> Callable[[], Tariff]:
    if config.price is not None:
        rates = Rates.of(config.price, write_premium=dialect.write_premium)
        return lambda: rates

    from tailrace.models.price_list import PriceList  # A third of a second to import.

    try:
        return PriceList(config.model, str(endpoint.url), endpoint.vendor).current
    except LookupError:
        raise ConfigError(
            f"models.{alias}.price: no price is known for {config.model!r}, so no budget could "
            'hold. Check the model\'s id, or add price = { input = "3.00", output = "15.00" } '
            'with its dollars per million tokens ("0" for a model that is free).'
        ) from None
