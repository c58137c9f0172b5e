"""Calls between services. Those made in one turn of the event loop travel as one message."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from nats.aio.msg import Msg

from tailrace import telemetry
from tailrace.bus.connection import INLINE_BYTES, REQUEST_SECONDS, Bus
from tailrace.bus.objects import Objects
from tailrace.bus.pool import PoolBus, permit_in_hand
from tailrace.bus.seals import Permit
from tailrace.errors import AccessDenied, TailraceError, Unavailable, error_from
from tailrace.tasks import Spawned, until_available
from tailrace.telemetry import served
from tailrace_schemas import subjects
from tailrace_schemas.errors import ErrorInfo

log = logging.getLogger("tailrace.bus")

type Handler[Question, Answer] = Callable[
    [list[Question]], Awaitable[Sequence[Answer | TailraceError]]
]
type _Judged[Answer] = tuple[Sequence[object], Sequence[Answer | TailraceError]]
type _Judge[Answer] = Callable[[bytes, dict[str, str] | None], Awaitable[_Judged[Answer]]]

TRANSIT_NAME = re.compile(r"[0-9a-f]{32}")

_BY_REFERENCE = b"@"
_TRANSFER_SECONDS = 30.0
_NOT_ITS_RUN = "A runner may ask only for a run that it was woken for, and what is that run's."
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Method[Question, Answer]:
    service: str
    name: str
    question: type[Question]
    answer: type[Answer]
    timeout: float = REQUEST_SECONDS
    for_pools: Callable[[Permit, Question], bool] | None = None
    """Whether a run's permit covers the question. Without this, no runner can ask."""

    @property
    def subject(self) -> str:
        return subjects.call(self.service, self.name)


def own_tenant(permit: Permit, question: Any) -> bool:
    return bool(permit.tenant == question.tenant)


class _Outcome[Answer](msgspec.Struct, array_like=True):
    answer: Answer | None
    error: ErrorInfo | None = None


class _Transit:
    """Carries a message that is too large for the bus."""

    def __init__(self, bus: Bus) -> None:
        self._objects = Objects(bus, subjects.TRANSIT_BUCKET)
        self._tidies = not isinstance(bus, PoolBus)  # The gateway deletes what a pool has read.

    async def pack(self, payload: bytes) -> bytes:
        if len(payload) <= INLINE_BYTES:
            return payload
        name = uuid.uuid4().hex
        await self._objects.put(name, payload)
        return _BY_REFERENCE + name.encode()

    async def unpack(self, payload: bytes) -> bytes:
        if not payload.startswith(_BY_REFERENCE):
            return payload
        name = payload[1:].decode(errors="replace")
        if not TRANSIT_NAME.fullmatch(name):  # A wildcard would name another's.
            raise Unavailable("The message refers to no payload.")
        payload = await self._objects.get(name)
        if self._tidies:
            with suppress(Unavailable):  # It expires anyway.
                await self._objects.delete(name)
        return payload


class Caller[Question, Answer]:
    def __init__(self, bus: Bus, method: Method[Question, Answer]) -> None:
        self._bus = bus
        self._method = method
        self._pool = pool = bus.pool if isinstance(bus, PoolBus) else None
        self._subject = subjects.from_pool(pool, method.subject) if pool else method.subject
        self._transit = _Transit(bus)
        self._decode = msgspec.json.Decoder(list[_Outcome[method.answer]]).decode  # type: ignore[name-defined]
        self._batch: list[tuple[bytes, asyncio.Future[Answer]]] | None = None
        self._batch_bytes = 0
        self._parents: list[str] = []
        self._sending = Spawned()

    async def __call__(self, question: Question) -> Answer:
        """Raises Unavailable if no replica answers; the question may have been acted on."""
        encoded = _encode((permit_in_hand.get(), question) if self._pool else question)
        self._batch_bytes += len(encoded) + 1
        if self._batch is None or self._batch_bytes > INLINE_BYTES:
            self._batch, self._parents, self._batch_bytes = [], [], len(encoded) + 2
            self._sending.start(self._send(self._batch, self._parents))
        if telemetry.tracing is not None:
            self._parents.append(served.parent_here())
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._batch.append((encoded, answer))
        return await answer

    async def _send(
        self, batch: list[tuple[bytes, asyncio.Future[Answer]]], parents: list[str]
    ) -> None:
        if self._batch is batch:
            self._batch = None
        try:
            payload = b"[%b]" % b",".join([asked for asked, _ in batch])
            outcomes = await self._exchange(payload, served.headers_for(parents))
        except (Unavailable, msgspec.DecodeError) as error:
            away = Unavailable(f"The {self._method.service} service is not answering. {error}")
            outcomes = [_Outcome(None, away.info)] * len(batch)
        for (_, answer), outcome in zip(batch, outcomes, strict=True):
            if answer.done():
                continue
            if outcome.error is None:
                answer.set_result(outcome.answer)  # type: ignore[arg-type]
            else:
                answer.set_exception(error_from(outcome.error))

    async def _exchange(
        self, payload: bytes, headers: dict[str, str] | None
    ) -> list[_Outcome[Answer]]:
        timeout = self._method.timeout + (_TRANSFER_SECONDS if len(payload) > INLINE_BYTES else 0)
        packed = await self._transit.pack(payload)
        reply = await self._bus.request(self._subject, packed, headers, timeout=timeout)
        return self._decode(await self._transit.unpack(reply))


def each[Question, Answer](
    answer_one: Callable[[Question], Awaitable[Answer]],
) -> Handler[Question, Answer]:
    """A handler for questions that gain nothing from being answered together."""

    async def guarded(question: Question) -> Answer | TailraceError:
        served.answering(question)
        try:
            return await answer_one(question)
        except TailraceError as error:
            return error
        except Exception as error:
            # Asking again would fail again, and its neighbours in the batch are not to blame.
            log.exception("A call could not be answered")
            return TailraceError(f"The service failed with {type(error).__name__}; see its log.")

    async def handle(questions: list[Question]) -> list[Answer | TailraceError]:
        return await asyncio.gather(*map(guarded, questions))

    return handle


@asynccontextmanager
async def serve[Question, Answer](
    bus: Bus, method: Method[Question, Answer], handle: Handler[Question, Answer]
) -> AsyncIterator[None]:
    """Answer the method's calls, as one of any number of replicas, until exit."""
    decode = msgspec.json.Decoder(list[method.question]).decode  # type: ignore[name-defined]
    decode_permitted = msgspec.json.Decoder(list[tuple[Permit, method.question]]).decode  # type: ignore[name-defined]
    transit = _Transit(bus)
    answering = Spawned()

    async def answers_to(questions: list[Question]) -> Sequence[Answer | TailraceError]:
        try:
            return await handle(questions)
        except TailraceError as error:
            return [error] * len(questions)

    async def for_a_service(payload: bytes, headers: dict[str, str] | None) -> _Judged[Answer]:
        questions = decode(payload)
        served.asked(headers, questions)
        return questions, await answers_to(questions)

    def refusal(permit: Permit, question: Question) -> TailraceError | None:
        assert method.for_pools is not None
        is_covered = bus.sealer.has_issued(permit) and method.for_pools(permit, question)
        return permit.lapse() if is_covered else AccessDenied(_NOT_ITS_RUN)

    async def for_a_pool(payload: bytes, headers: dict[str, str] | None) -> _Judged[Answer]:
        asked = decode_permitted(payload)
        questions = [question for _, question in asked]
        served.asked(headers, questions)
        refusals = [refusal(permit, question) for permit, question in asked]
        allowed = [question for (_, question), no in zip(asked, refusals, strict=True) if not no]
        answers = iter(await answers_to(allowed) if allowed else ())
        return questions, [no or next(answers) for no in refusals]

    async def answer(judge: _Judge[Answer], message: Msg) -> None:
        reply = b""  # Reads as no responder, so the caller need not wait out its timeout.
        try:
            with suppress(Unavailable):
                began = time.time_ns()
                asked, answers = await judge(await transit.unpack(message.data), message.headers)
                said = [(None, a.info) if isinstance(a, TailraceError) else (a,) for a in answers]
                reply = await transit.pack(_encode(said))
                served.answered(method.service, method.name, began, asked, answers)
        finally:
            await bus.reply(message, reply)

    async def receive(judge: _Judge[Answer], message: Msg) -> None:
        answering.start(answer(judge, message))

    doors: dict[str, _Judge[Answer]] = {method.subject: for_a_service}
    if method.for_pools is not None:
        doors[subjects.from_pool("*", method.subject)] = for_a_pool
    try:
        async with AsyncExitStack() as stack:
            for subject, judge in doors.items():
                await stack.enter_async_context(
                    bus.subscribed(subject, partial(receive, judge), method.service, drain=True)
                )
            await until_available(bus.flush)
            yield
    finally:
        await answering.finish(grace=REQUEST_SECONDS)
