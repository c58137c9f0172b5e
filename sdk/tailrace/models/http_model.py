"""A model behind HTTP: a dialect, a transport and a tariff."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from msgspec.json import encode

from tailrace.config import ModelConfig
from tailrace.errors import ConfigError
from tailrace.models.capabilities import capabilities_of
from tailrace.models.dialect import Dialect, Unfinished
from tailrace.models.endpoint import Endpoint, Vendor
from tailrace.models.estimate import Estimate
from tailrace.models.failures import UNREADABLE, Complaint, failure, read_complaint
from tailrace.models.pricing import Rates, Tariff
from tailrace.models.transcript import Transcript
from tailrace.models.transport import Response, Transport
from tailrace.ports import CallFailed, Capabilities, Completion, ModelRequest
from tailrace_schemas.errors import ErrorCode

log = logging.getLogger(__name__)

# No tokenizer makes more than a token of a byte. This covers what a provider adds unseen.
HIDDEN_TOKENS = 1000


@dataclass(slots=True)
class _Run:
    """What a model keeps in a run's memo."""

    transcript: Transcript
    settings: dict[str, Any]
    opening: bytes = b""
    """The request's JSON up to the first item of the history."""
    refusals_seen: int = -1
    estimate: Estimate = field(default_factory=Estimate)


class HttpModel:
    def __init__(
        self, alias: str, config: ModelConfig, vendor: Vendor, endpoint: Endpoint, dialect: Dialect
    ) -> None:
        self.name = config.model
        self.timeout = config.timeout
        self.provider = str(endpoint.url.origin())
        self._config = config
        self._listing = (config.model, str(endpoint.url), vendor.id)
        self._memo_key = f"model:{alias}"
        self._cap = config.max_output_tokens
        self._dialect = dialect
        self._tariff = _find_tariff(alias, config, vendor, endpoint)
        self._transport = Transport(alias, endpoint)
        self._refused: set[tuple[str, bytes]] = set()

    @cached_property
    def capabilities(self) -> Capabilities:
        from tailrace.models.price_list import context_window

        return capabilities_of(self._config, context_window(*self._listing))

    def prepare(self, request: ModelRequest) -> "_HttpCall":
        cap = min(request.max_output_tokens or self._cap, self._cap)
        dialect = self._dialect if cap == self._cap else replace(self._dialect, cap=cap)  # type: ignore[type-var]
        key = f"{self._memo_key}:{cap}"
        run: _Run | None = request.memo.get(key)
        if run is None:
            transcript = Transcript(dialect, request.instructions)
            run = request.memo[key] = _Run(transcript, dialect.settings(request))
        history = run.transcript.encode(request.messages)
        tariff = self._tariff()
        bound = tariff.bound(len(self._opening(run)) + len(history) + HIDDEN_TOKENS, cap)
        return _HttpCall(self, run, history, tariff, bound, dialect, request, len(request.messages))

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def complete(self, call: "_HttpCall") -> Completion:
        response = await self._transport.post(call.body)
        if response.status != 200:
            raise self._failure(call.run, response, response.body.decode(errors="replace"))
        try:
            reply, metered = call.dialect.read(response.body, call.run.transcript.call_ids)
        except (Unfinished, *UNREADABLE) as error:
            raise self._failure(call.run, response, f"The body is no reply. {error}") from None
        if metered is None:
            return Completion(reply, None, call.bound)
        return Completion(reply, metered.usage, call.tariff.cost(metered))

    def _opening(self, run: _Run) -> bytes:
        if run.refusals_seen != len(self._refused):
            run.refusals_seen = len(self._refused)
            for each in self._dialect.negotiable if self._refused else ():
                if (each.field, encode(run.settings.get(each.field))) in self._refused:
                    value = run.settings.pop(each.field)
                    if each.instead:
                        run.settings[each.instead] = value
            empty = encode(run.settings | {self._dialect.history_field: ()})
            run.opening = empty.removesuffix(b"]}")
        return run.opening

    def _failure(self, run: _Run, response: Response, otherwise: str) -> CallFailed:
        complaint = read_complaint(response.body) or Complaint(otherwise)
        message = self._transport.describe(f"answered HTTP {response.status}", complaint.message)
        if response.status in (400, 422) and self._concede(run, complaint, message):
            return CallFailed(message, code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=False)
        return failure(message, response.status, response.headers, complaint)

    def _concede(self, run: _Run, complaint: Complaint, message: str) -> bool:
        """If the server refused a field that we can do without, leave it out from now on."""
        for each in self._dialect.negotiable:
            if each.field in run.settings and each.refusal.search(complaint.message):
                refused = (each.field, encode(run.settings[each.field]))
                if refused not in self._refused:
                    log.warning("%s Later requests will do without %s.", message, each.field)
                    self._refused.add(refused)
                return True
        return False


@dataclass(frozen=True, slots=True)
class _HttpCall:
    model: HttpModel
    run: _Run
    history: bytes
    tariff: Tariff
    bound: int
    dialect: Dialect
    request: ModelRequest
    length: int

    @property
    def input_tokens(self) -> int:
        return self.run.estimate.of(self.request, self.length)

    @property
    def body(self) -> bytes:
        return b"".join((self.model._opening(self.run), self.history, b"]}"))

    async def send(self, on_text: Callable[[str], None] | None = None) -> Completion:
        completion = await self.model.complete(self)
        if on_text and completion.reply.text:
            on_text(completion.reply.text)
        return completion


def _find_tariff(
    alias: str, config: ModelConfig, vendor: Vendor, endpoint: Endpoint
) -> Callable[[], Tariff]:
    if config.price is not None:
        rates = Rates.of(config.price)
        return lambda: rates

    from tailrace.models.price_list import PriceList  # A third of a second to import.

    try:
        return PriceList(config.model, str(endpoint.url), vendor.id).current
    except LookupError:
        raise ConfigError(
            f"models.{alias}.price: no price is known for {config.model!r}, so no budget could "
            'hold. Check the model\'s id, or add price = { input = "3.00", output = "15.00" } '
            'with its dollars per million tokens ("0" for a model that is free).'
        ) from None
