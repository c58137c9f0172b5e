"""Making one tool call: validate, authorize, record the intent, run, record the outcome."""

import asyncio
from datetime import datetime
from itertools import count
from typing import Any

from tailrace.context import ToolContext
from tailrace.driver.attempt import CLOCK_SKEW, Attempt
from tailrace.driver.operations import Operation
from tailrace.driver.permission import objection
from tailrace.driver.session import Session, encodable, milliseconds
from tailrace.engine import phrases
from tailrace.engine.decide import is_suspect
from tailrace.engine.state import CallState
from tailrace.errors import ToolFailed, ToolRetry
from tailrace.shapes import Misfit
from tailrace_schemas import names
from tailrace_schemas.facts import ToolStarted
from tailrace_schemas.spending import Charge, Held


async def run_calls(session: Session, calls: list[CallState]) -> None:
    if len(calls) == 1:
        await _prepare(session, calls[0]).make()
        return
    attempts = [_prepare(session, call) for call in calls]
    reserving = asyncio.Lock()
    running = [asyncio.create_task(attempt.make(reserving)) for attempt in attempts]
    try:
        await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()
        await asyncio.wait(running)


def _prepare(session: Session, call: CallState) -> "Call":
    tool = session.agent.tools.get(call.call.name)
    assert tool is not None, "compatibility was checked at the claim"
    return Call(session, call, tool)


class Call(Attempt):
    __slots__ = ("_abandoned",)

    async def make(self, reserving: asyncio.Lock | None = None) -> None:
        self._abandoned: asyncio.Future[Any] | None = None
        if not await self._is_permitted() or not await self._operation_is_at_rest():
            return
        limit = self.session.host.gates.limit_of(self.tool)
        if limit is None:
            await self._in_turn(reserving)
            return
        await limit.acquire()
        try:
            await self._in_turn(reserving)
        finally:
            if self._abandoned is None:
                limit.release()
            else:  # Its thread is still running, and still counts.
                self._abandoned.add_done_callback(lambda _: limit.release())

    async def _is_permitted(self) -> bool:
        try:
            self.arguments = self.tool.parse_arguments(self.call.call.arguments)
            self._name_keys()
        except Misfit as misfit:
            self.report("invalid", phrases.invalid_arguments(str(misfit)))
            return False
        except Exception as error:  # from a validator, or the key function
            context = self.session.context(self.tool.timeout)
            detail = await self.session.explain(error, context, self.tool.name)
            self.report("failed", phrases.tool_raised(type(error).__name__), detail=detail)
            return False
        denial = await objection(self.session, self.tool, self.arguments, self.idempotency_key)
        if denial is not None:
            self.report("denied", denial[0], detail=denial[1])
        return denial is None

    def _name_keys(self) -> None:
        state, earlier = self.session.state, self.call.intent
        if earlier is not None:  # Even in a run that copied the call, or under changed code.
            self.idempotency_key, self.business_key = earlier.idempotency_key, earlier.business_key
        elif self.tool.key is not None:
            key = self.tool.key.call_now(self.session.context(self.tool.timeout), self.arguments)
            if key is None or key == "":
                raise ValueError("the key function returned nothing")
            self.business_key = encodable(str(key))[:256]
            self.idempotency_key = names.digest(state.tenant, self.tool.name, str(key))
        else:
            self.idempotency_key = names.digest(state.run, str(state.steps), str(self.call.index))
        if self.business_key is not None:
            self.operation = Operation(self.session, self.idempotency_key)

    async def _operation_is_at_rest(self) -> bool:
        """Wait while another run may still be doing the same operation. False if interrupted."""
        if self.operation is None:
            return True
        for rounds in count(1):
            record = await self.operation.read()
            if record.deadline is None or self.session.now() >= record.deadline + CLOCK_SKEW:
                break
            if self.tool.effect == "idempotent" and record.run == self.session.state.run:
                break
            await self.session.pause(rounds)
            if self.session.interrupted:
                return False
        return True

    async def _in_turn(self, reserving: asyncio.Lock | None) -> None:
        if is_suspect(self.session.state):
            async with self.session.host.gates.solitary:
                await self._start(reserving, alone=True)
        else:
            await self._start(reserving, alone=False)

    async def _start(self, reserving: asyncio.Lock | None, *, alone: bool) -> None:
        session, tool = self.session, self.tool
        if session.interrupted or self._settled_by_record():
            return
        if tool.cost:
            # One at a time, so that each read's hold counts those of the reads beside it.
            async with reserving or asyncio.Lock():
                held = await session.reserve(tool.cost, tool.charge_as, tool.name)
                if held is None:
                    return
                context = self._intend(held, alone)
        elif tool.effect != "read" or alone:
            context = self._intend(None, alone)
        else:
            # The reply that asked for this read is worth an append of its own if the read is slow.
            if tool not in session.host.gates.instant:
                await session.recorder.commit()
            await self._run(session.context(tool.timeout, self.idempotency_key), None)
            return
        await session.recorder.commit()
        assert self.call.intent is not None
        held = self.call.intent.held
        if self.operation is not None and not await self.operation.begin(context.deadline):
            self._charge(held, "0")
            message = "Another run began the same operation."
            self.report("retryable", message, retry_at=session.now())
            return
        await self._run(context, held)

    def _settled_by_record(self) -> bool:
        """If another call did the operation, or may have, this one shares its outcome."""
        if self.operation is None:
            return False
        record = self.operation.record
        if record.state == "free" or (
            record.state == "pending" and self.tool.effect == "idempotent"
        ):
            return False
        self._record_intent(record.deadline or self.session.now(), None, alone=False)
        if not self.done_already():
            self.report(
                "unknown", f"The same operation was begun by {record.run}, with no outcome."
            )
        return True

    def _intend(self, held: Held | None, alone: bool) -> ToolContext[Any]:
        context = self.session.context(self.tool.timeout, self.idempotency_key)
        self._record_intent(context.deadline, held, alone=alone)
        return context

    def _record_intent(self, deadline: datetime, held: Held | None, *, alone: bool) -> None:
        tool, index = self.tool, self.call.index
        self.session.recorder.record(
            ToolStarted(
                index,
                tool.name,
                tool.effect,
                self.idempotency_key,
                deadline,
                self.business_key,
                held,
                alone,
            )
        )

    async def _run(self, context: ToolContext[Any], held: Held | None) -> None:
        session = self.session
        began = session.now()
        limit = asyncio.timeout((context.deadline - began).total_seconds())
        value: object = None
        error: BaseException | None = None
        try:
            async with limit:
                value = await self._invoke(context)
        except asyncio.CancelledError as cancelled:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            error = cancelled  # The tool's own, from something that it awaited.
        except (Exception, SystemExit) as raised:
            error = raised
        self.latency_ms = milliseconds(began, session.now())
        if error is None:
            self._charge(held, context.reported_cost or (held.usd if held else None))
            await self.succeeded(value, context)
        elif isinstance(error, ToolFailed | ToolRetry):
            self._charge(held, context.reported_cost or "0")
            await self._did_nothing(error, context)
        else:
            self._charge(held, None)
            await self._broke(error, context, timed_out=limit.expired())

    async def _invoke(self, context: ToolContext[Any]) -> object:
        session, instant = self.session, self.session.host.gates.instant

        def require_time_left() -> None:
            # A successor may reconcile once the deadline has passed, so never start after it.
            if session.now() >= context.deadline:
                raise ToolRetry("The call's deadline passed before it could start.")

        def it_waits() -> None:
            instant.discard(self.tool)
            session.recorder.commit_meanwhile()

        def abandoned(thread: asyncio.Future[Any]) -> None:
            self._abandoned = thread

        on_first_wait = asyncio.get_running_loop().call_soon(it_waits)
        if self.tool.body.is_async:
            instant.add(self.tool)
        try:
            return await self.tool.body.call(context, self.arguments, require_time_left, abandoned)
        finally:
            on_first_wait.cancel()

    def _charge(self, held: Held | None, usd: str | None) -> None:
        if held is not None:
            self.charge = Charge(held.id, usd or held.usd, held.kind, held.item, None, usd is None)

    def _next_try(self, at_least: float = 0.0) -> datetime | None:
        if self.call.tries >= self.tool.retries:
            return None
        return self.session.retry_time(self.call.tries + 1, first=0.2, at_least=at_least)

    async def _did_nothing(self, error: ToolFailed | ToolRetry, context: ToolContext[Any]) -> None:
        content = await self.guarded(str(error), context)
        if self.operation is not None:
            await self.operation.take_back()
        if isinstance(error, ToolRetry):
            retry_at = self._next_try(error.after)
            self.report("retryable", content, trusted=self.tool.trusted, retry_at=retry_at)
        else:
            self.report("failed", content, trusted=self.tool.trusted)

    async def _broke(
        self, error: BaseException, context: ToolContext[Any], timed_out: bool
    ) -> None:
        if timed_out:
            content, detail = phrases.timed_out(self.tool.timeout), ""
        else:
            content = phrases.tool_raised(type(error).__name__)
            detail = await self.session.explain(error, context, self.tool.name)
        if self.tool.effect != "read":
            retry_at = self._next_try() if self.tool.effect == "idempotent" else None
            self.report("unknown", content, retry_at=retry_at, detail=detail)
        elif timed_out:
            self.report("retryable", content, retry_at=self._next_try())
        else:
            self.report("failed", content, detail=detail)
