"""What one token may do. The run's own claim serves it, so its calls are the run's own."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any

import msgspec
from msgspec import structs

from tailrace.door import blocked
from tailrace.driver.holds import reserve
from tailrace.driver.proxying import Proxying
from tailrace.driver.shift import milliseconds
from tailrace.engine.endings import at_worst, unanswered
from tailrace.errors import BudgetExceeded, ConfigError, GuardBlocked, TailraceError, Unavailable
from tailrace.models.http_model import HIDDEN_TOKENS, HttpModel
from tailrace.ports import CallFailed, Fenced, Model
from tailrace.proxy.access import ProxiedModel
from tailrace.proxy.apis import APIS, MISSHAPEN, Json
from tailrace.proxy.exchange import Exchange, Whole
from tailrace.proxy.record import Prefixes
from tailrace.proxy.refusals import Refused, revoked
from tailrace.proxy.relay import Relay
from tailrace.proxy.screening import Screen, Screened
from tailrace.scrubber import scrub
from tailrace_schemas.conversation import Reply
from tailrace_schemas.money import to_usd
from tailrace_schemas.proxied import ProxyAnswered, ProxyRequested
from tailrace_schemas.spending import Charge, Held

GRACE_SECONDS = 10.0
"""How long a client has to leave once it is refused for good. Then the block is cancelled."""

CALLS_AT_ONCE = 16


class Session:
    def __init__(self, owner: Proxying, aliases: Sequence[str]) -> None:
        if not aliases or not all(isinstance(alias, str) for alias in aliases):
            raise ConfigError('ctx.model_proxy takes aliases, like ctx.model_proxy("smart").')
        self.shift = shift = owner.shift
        self.token = ""
        """Given by the door that serves it."""
        self.room = asyncio.Semaphore(CALLS_AT_ONCE)
        self._owner = owner
        self._models = {alias: _proxiable(alias, shift.hosted.model(alias)) for alias in aliases}
        self._screens = {
            alias: Screen(APIS[model.config.api](model, shift.state.tenant), self._guarded)
            for alias, model in self._models.items()
        }
        self._prefixes = Prefixes()
        self._context = contextvars.copy_context()  # It has the run's permit and its trace.
        self._calls: set[asyncio.Task[Any]] = set()
        self._endings: dict[str, ProxyAnswered] = {}
        """For each call in flight, what to record if it is cut short now."""
        self._limit = asyncio.timeout(None)
        self._is_open = False
        self._refused: Refused | None = None

    @property
    def models(self) -> dict[str, ProxiedModel]:
        return {
            alias: ProxiedModel(model.config.api, model.name, model.config.max_output_tokens)
            for alias, model in self._models.items()
        }

    @asynccontextmanager
    async def lasting(self) -> AsyncIterator[None]:
        """Whatever the client made of a final refusal, its cause is what leaves the block."""
        try:
            try:
                async with self._limit:
                    self._is_open = True
                    try:
                        yield
                    finally:
                        self._is_open = False
            except Exception:
                if self._refused is None:
                    await self._let_calls_end()
                    raise
            await self._let_calls_end()
        finally:
            self.close()
        if self._refused is not None:
            raise self._owner.ending or Unavailable(str(self._refused))

    async def _let_calls_end(self) -> None:
        """To learn what they cost. The tool's timeout still holds."""
        if self._calls:
            await asyncio.wait(self._calls)

    def close(self) -> None:
        self._is_open = False
        for call in self._calls:
            call.cancel()
        for hold in list(self._endings):
            self._record_end(hold)

    def require_open(self) -> None:
        if not self._is_open:
            raise revoked()
        if self._refused is None:
            interruption = self.shift.host.interruption(self.shift.state)
            if interruption is None or interruption.reason != "stopped":
                return
            self._owner.is_stopped = True
            self._refuse_for_good(Refused(interruption.message, 403))
        assert self._refused is not None
        raise Refused(str(self._refused), self._refused.status)

    def _refuse_for_good(self, refused: Refused) -> Refused:
        if self._refused is None:
            self._refused = refused
            if self._is_open:
                self._limit.reschedule(asyncio.get_running_loop().time() + GRACE_SECONDS)
        return refused

    def alias_for(self, name: object, path: str) -> str:
        here = [alias for alias, screen in self._screens.items() if screen.api.path == path]
        alias = next((each for each in here if each == name), None)
        if alias := alias or next((each for each in here if self._models[each].name == name), None):
            return alias
        usable = ", ".join(here) or "none"
        raise Refused(
            f"This run has no model {str(name)[:100]!r} at {path}. It has: {usable}.", 404
        )

    async def call(self, client: Exchange, given: Json) -> Whole | None:
        """None if the answer has been streamed. Or raise Refused."""
        self.require_open()
        call = asyncio.create_task(self._answer(client, given), context=self._context.copy())
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        await asyncio.wait([call])
        if call.cancelled():
            raise revoked()
        return call.result()

    async def _answer(self, client: Exchange, given: Json) -> Whole | None:
        try:
            return await self._call(client, given)
        except (BudgetExceeded, GuardBlocked, Fenced) as error:
            self._owner.ending = self._owner.ending or error
            status = 402 if isinstance(error, BudgetExceeded) else 403
            refused = revoked() if isinstance(error, Fenced) else Refused(error.message, status)
            raise self._refuse_for_good(refused) from None

    async def _call(self, client: Exchange, given: Json) -> Whole | None:
        alias = self.alias_for(given.get("model"), client.path)
        model, screen = self._models[alias], self._screens[alias]
        try:
            envelope, cap = screen.api.envelope(given)
            wants_usage = bool((given.get("stream_options") or {}).get("include_usage"))
            request = await screen.request(envelope)
        except (CallFailed, ConfigError) as error:
            raise Refused(error.message) from None
        except MISSHAPEN as error:
            raise Refused(f"The request is not in this API's form ({error!r:.200}).") from None
        body, tariff = msgspec.json.encode(request.sent), model.tariff()
        tokens = len(body) - request.load.size + request.load.bound + HIDDEN_TOKENS
        headers = {k: client.headers[k] for k in screen.api.headers if k in client.headers}
        relay = Relay(model, client, cap, wants_usage)
        async with self.shift.host.gates.providers.get(model.provider) or nullcontext():
            held = await self._reserve(alias, tariff.bound(tokens, cap), request)
            try:
                began, charge, reply, error_info = self.shift.now(), at_worst(held), None, None
                try:
                    reply, metered = await relay.send(
                        body, headers, stream=bool(given.get("stream"))
                    )
                    if metered is not None:
                        cost = to_usd(tariff.cost(metered))
                        charge = Charge(held.id, cost, held.kind, held.item, metered.usage)
                except CallFailed as failure:
                    error_info = failure.info
                    if not failure.maybe_billed:
                        charge = Charge(held.id, to_usd(0), held.kind, held.item)
                ended = ProxyAnswered(
                    charge, milliseconds(began, self.shift.now()), None, error_info
                )
                self._endings[held.id] = ended
                if reply is not None:
                    self._endings[held.id] = structs.replace(ended, reply=await self._shown(reply))
            finally:
                self._record_end(held.id)
        if isinstance(relay.rest, Refused):
            raise relay.rest
        return relay.rest

    async def _reserve(self, alias: str, bound: int, request: Screened) -> Held:
        """The append also proves that the run has not been ended, or taken by another runner."""
        shift = self.shift
        async with shift.reserving:
            self.require_open()
            item = self._models[alias].name
            held = await reserve(shift, bound, shift.agent.charge_as, item, within_tool=True)
            if held is None:
                self.require_open()
                raise Refused("The runner is stopping.", 503)
            fields = self._prefixes.pieces_of(request.recorded, shift.state.ordinal + 1)
            shift.recorder.record(ProxyRequested(self._owner.call, alias, held, fields))
            self._endings[held.id] = unanswered(held)
        await shift.recorder.commit()
        return held

    def _record_end(self, hold: str) -> None:
        if ended := self._endings.pop(hold, None):
            self.shift.finished(ended)

    async def _guarded(self, text: str) -> str:
        text = scrub(text.replace(self.token, "[secret]"), self.shift.state.tenant)
        verdict = await self.shift.check("tool_result", text, True, self._owner.tool)
        if verdict.action in ("block", "ask"):
            raise blocked("tool_result", verdict)
        return verdict.text if verdict.action == "redact" else text

    async def _shown(self, reply: Reply) -> Reply:
        """For the record alone. The client has had the reply already."""
        said = [reply.text, *(call.arguments for call in reply.calls)]
        try:
            guarded = await self._guarded(msgspec.json.encode(said).decode())
            text, *arguments = msgspec.json.decode(guarded, type=list[str])
        except (TailraceError, msgspec.DecodeError):
            return Reply(reply.stop)
        calls = zip(reply.calls, arguments, strict=True)
        return Reply(reply.stop, text, tuple(structs.replace(c, arguments=a) for c, a in calls))


def _proxiable(alias: str, model: Model) -> HttpModel:
    if not isinstance(model, HttpModel) or model.config.api not in APIS:
        raise ConfigError(f"The model proxy serves the apis {', '.join(APIS)}; {alias} has none.")
    if model.config.cloud in ("bedrock", "vertex"):
        raise ConfigError(f"The model proxy cannot serve {alias}, on {model.config.cloud}.")
    return model
