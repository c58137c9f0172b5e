"""One connection to the services' account, with requests cheap enough for the run path."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime
from itertools import count
from typing import Any

import msgspec
import nats.errors
from nats.aio.msg import Msg

from tailrace.bus.nats_client import NatsClient
from tailrace.bus.seals import Sealer
from tailrace.config import Settings
from tailrace.config.tls import tls_context
from tailrace.errors import ConfigError, Unavailable
from tailrace_schemas import subjects

log = logging.getLogger("tailrace.bus")

INLINE_BYTES = 768 << 10
"""Larger payloads go by reference. NATS allows 1 MiB by default, headers included."""

REQUEST_SECONDS = 3.0
FENCE_HEADER = "Nats-Expected-Last-Subject-Sequence"
WRONG_LAST_SEQUENCE = 10071

type Handler = Callable[[Msg], Awaitable[None]]


class Refused(Unavailable):
    """JetStream answered with an error."""

    def __init__(self, err_code: int, description: str) -> None:
        super().__init__(f"JetStream refused: {description} ({err_code})")
        self.err_code = err_code


class _ApiError(msgspec.Struct):
    err_code: int = 0
    description: str = ""


class _Answer(msgspec.Struct):
    seq: int = 0
    error: _ApiError | None = None


class StoredMessage(msgspec.Struct):
    subject: str
    seq: int
    time: datetime
    data: bytes = b""


class _Got(msgspec.Struct):
    message: StoredMessage


_NO_MESSAGE = 10037
_API_ANSWER = b'{"type":"io.nats.jetstream.api.'
_NO_LEADER = b'"err_code":10008'
_LEADER_SECONDS = 0.5
_decode_answer = msgspec.json.Decoder(_Answer).decode
_decode_got = msgspec.json.Decoder(_Got).decode


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except (nats.errors.Error, OSError) as error:
        raise Unavailable(f"NATS is not answering: {error or type(error).__name__}") from error


class Bus:
    sealer: Sealer
    """Once connected, and never on a pool's bus."""

    def __init__(self, settings: Settings, name: str) -> None:
        self.settings = settings
        self.name = name
        self.nc = NatsClient()
        self._inbox = self.new_inbox()
        self._tokens = count()
        self._waiting: dict[str, asyncio.Future[Msg | None]] = {}

    def new_inbox(self) -> str:
        return f"{subjects.inbox(self.name)}.{secrets.token_hex(11)}"

    def seal(self, tenant: str, run: str) -> str:
        return self.sealer.seal(tenant, run)

    async def open(self) -> None:
        if self.settings.nats_url is None:
            raise ConfigError(
                "No NATS server is configured. Start `tailrace dev` in this folder, "
                "or set TAILRACE_NATS_URL."
            )
        await self.nc.connect(
            self.settings.nats_url.get_secret_value().split(","),
            name=f"tailrace-{self.name}",
            tls=tls_context(self.settings.tls.nats),
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.25,  # type: ignore[arg-type]
            ping_interval=5,
            skip_subject_validation=True,  # Subjects hold only names checked at the door.
            # With a buffer, a publish during an outage is sent after its caller gave up, and a
            # large one waits for a flush that swallows cancellation and may never come.
            pending_size=0,
            error_cb=self._report,
            disconnected_cb=self._give_up_waiting,
        )
        await self.nc.subscribe(f"{self._inbox}.*", cb=self._answered)

    async def close(self) -> None:
        with suppress(nats.errors.Error, OSError):
            await self.nc.close()

    async def _report(self, error: Exception) -> None:
        log.warning("NATS: %s", error or type(error).__name__)

    async def _give_up_waiting(self) -> None:
        for answer in self._waiting.values():
            _settle(answer, None)

    async def _answered(self, message: Msg) -> None:
        answer = self._waiting.get(message.subject)
        if answer is None:
            return
        if message.data.startswith(_API_ANSWER) and _NO_LEADER in message.data[:200]:
            # A replica that has lost touch says this even while there is a leader, and often first.
            asyncio.get_running_loop().call_later(_LEADER_SECONDS, _settle, answer, message)
        else:
            _settle(answer, message)

    async def publish(
        self, subject: str, payload: bytes = b"", headers: dict[str, str] | None = None
    ) -> None:
        """At most once: for hints and acknowledgements, whose loss something else makes good."""
        try:  # noqa: SIM105  (a `with` would cost more than the publish)
            await self.nc.publish(subject, payload, headers=headers)
        except (nats.errors.Error, OSError):
            pass

    @asynccontextmanager
    async def subscribed(
        self, subject: str, handle: Handler, queue: str = "", *, drain: bool = False
    ) -> AsyncIterator[None]:
        """With `drain`, what the server had already sent is still handled on exit."""
        with translated():
            subscription = await self.nc.subscribe(subject, queue=queue, cb=handle)
        try:
            yield
        finally:
            with suppress(nats.errors.Error, OSError):
                if drain and self.nc.is_connected:
                    async with asyncio.timeout(REQUEST_SECONDS):
                        await subscription.drain()  # type: ignore[no-untyped-call]
                else:
                    await subscription.unsubscribe()

    async def reply(self, request: Msg, payload: bytes) -> None:
        if request.reply:  # A publish with no subject would end the connection.
            await self.publish(request.reply, payload)

    async def flush(self) -> None:
        """Return once the server has seen all that was sent, subscriptions included."""
        with translated():
            await self.nc.flush()

    async def request(
        self,
        subject: str,
        payload: bytes,
        headers: dict[str, str] | None = None,
        timeout: float = REQUEST_SECONDS,
    ) -> bytes:
        if not self.nc.is_connected:
            raise Unavailable("NATS is not connected.")
        loop = asyncio.get_running_loop()
        reply = f"{self._inbox}.{next(self._tokens)}"
        answer: asyncio.Future[Msg | None] = loop.create_future()
        self._waiting[reply] = answer
        timer = loop.call_later(timeout, _settle, answer, None)
        try:
            await self.nc.publish(subject, payload, reply, headers)
            message = await answer
        except (nats.errors.Error, OSError) as error:
            raise Unavailable(f"NATS is not answering: {error}") from error
        finally:
            timer.cancel()
            del self._waiting[reply]
        if message is None or not message.data:
            raise Unavailable(f"Nothing answers on {subject}.")
        return message.data

    async def store(
        self, subject: str, payload: bytes, headers: dict[str, str] | None = None
    ) -> int:
        """Publish to a stream and return the sequence that it was stored at."""
        position = _checked(await self.request(subject, payload, headers)).seq
        if not position:
            # A 2.10 cluster calls a message a duplicate of one that it has only seen: one that is
            # still being replicated, or was refused.
            raise Unavailable(f"An earlier try on {subject} has the same id, and is not stored.")
        return position

    async def api(self, operation: str, body: object = None, timeout: float = 10) -> dict[str, Any]:
        """Call the JetStream API. Raw JSON sends only what every supported server knows."""
        payload = b"" if body is None else msgspec.json.encode(body)
        answer = await self.request(f"$JS.API.{operation}", payload, timeout=timeout)
        _checked(answer)
        return msgspec.json.decode(answer, type=dict[str, Any])

    async def stored(self, stream: str, **which: int | str) -> StoredMessage | None:
        """One message, by `seq` or `last_by_subj`, from the stream's leader."""
        answer = await self.request(f"$JS.API.STREAM.MSG.GET.{stream}", msgspec.json.encode(which))
        try:
            _checked(answer)
        except Refused as error:
            if error.err_code == _NO_MESSAGE:
                return None
            raise
        return _decode_got(answer).message

    async def stream_state(self, stream: str) -> dict[str, Any]:
        state: dict[str, Any] = (await self.api(f"STREAM.INFO.{stream}", timeout=3))["state"]
        return state


def _checked(payload: bytes) -> _Answer:
    answer = _decode_answer(payload)
    if answer.error is not None:
        raise Refused(answer.error.err_code, answer.error.description)
    return answer


def _settle(answer: asyncio.Future[Msg | None], message: Msg | None) -> None:
    if not answer.done():
        answer.set_result(message)
