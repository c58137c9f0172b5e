"""Paid embedding calls, under the same holds and settlement as a run's model calls.

Each call has a journal of its own: `started`, so that the ledger's sweeper knows that the hold is
still wanted; `requested`, once it is granted; then `replied` or `failed`, with the charge. It has
no acceptance and no result, so it is nobody's run. The gateway therefore never closes or removes
it, and `tidy` does both.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import count

from tailrace.bus import Bus
from tailrace.bus.calls import Caller
from tailrace.bus.extent import new_service_journal
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.remote import SETTLED, RemoteBudget
from tailrace.engine.endings import at_worst
from tailrace.engine.state import RunState
from tailrace.errors import BudgetExceeded, Unavailable
from tailrace.ports import CallFailed, Entry, Fenced
from tailrace.postgres import Pool, reachable
from tailrace.recorder import Recorder
from tailrace.tasks import backoff
from tailrace.telemetry.place import traceparent_here
from tailrace_schemas import facts, subjects
from tailrace_schemas.conversation import Reply, Usage
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.money import to_usd
from tailrace_schemas.remembering_calls import Erase
from tailrace_schemas.retrieval_calls import Scope
from tailrace_schemas.spending import Charge, Held, Hold
from tailrace_schemas.trace import traceparent_for

AGENT = "_memory"
"""Stands for the agent where none pays. No real agent can have this name."""

_STEP_SECONDS = 15
_PAGE = 64
_ABANDONED = ErrorInfo(ErrorCode.MODEL_UNAVAILABLE, "The call was never sent.")

_OPEN = "INSERT INTO metered_calls VALUES ($1, $2, $3, true, now() + $4)"
_CLOSE = "UPDATE metered_calls SET is_open = false, due_at = now() + $2 WHERE run = $1"
_THEIRS = "SELECT run FROM metered_calls WHERE tenant = $1 AND user_id = coalesce($2, user_id)"
_DUE = (
    "SELECT run, tenant, is_open FROM metered_calls WHERE due_at < now() ORDER BY due_at LIMIT $1"
)


@dataclass(frozen=True, slots=True)
class Billed[Answer]:
    answer: Answer
    tokens: int
    """0 if the provider did not say; the call is then charged at its bound."""
    cost: int


class Meter:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._bus = bus
        self._pool = pool
        self._journal = JetStreamJournal(bus)
        self._budget = RemoteBudget(bus)
        self._settled = Caller(bus, SETTLED)
        self._longest = timedelta(
            seconds=bus.settings.memory.embeddings.timeout + 3 * _STEP_SECONDS
        )
        self._retention = bus.settings.storage.retention

    async def call[Answer](
        self, payer: Scope, model: str, bound: int, send: Callable[[], Awaitable[Billed[Answer]]]
    ) -> Answer:
        """Make one request that costs at most `bound`, or raise BudgetExceeded instead."""
        run = new_service_journal(self._bus)
        agent, trace = payer.agent or AGENT, traceparent_for(run, traceparent_here())
        recorder = Recorder(self._journal, RunState(payer.tenant, payer.user, run, agent, trace))
        held = Held(run, to_usd(bound), "embedding", model)
        with reachable():
            await self._pool.execute(_OPEN, run, payer.tenant, payer.user, self._longest)
        try:
            async with asyncio.timeout(_STEP_SECONDS):
                await self._reserve(recorder, held, bound)
            began = recorder.clock.now()
            try:
                billed = await send()
            except CallFailed as error:
                charge = at_worst(held) if error.maybe_billed else _free(held)
                await self._end(recorder, facts.ModelFailed(error.info, charge))
                raise
            latency = (recorder.clock.now() - began) // timedelta(milliseconds=1)
            charge = Charge(run, to_usd(billed.cost), held.kind, model, Usage(billed.tokens))
            replied = facts.ModelReplied(
                Reply("end"), latency, charge if billed.tokens else at_worst(held)
            )
            await self._end(recorder, replied)
        except (TimeoutError, Fenced):
            raise Unavailable("An embedding call could not be recorded in time.") from None
        return billed.answer

    async def _reserve(self, recorder: Recorder, held: Held, bound: int) -> None:
        state = recorder.state
        limits = facts.Limits(1, 0, 0, 1)
        recorder.record(facts.RunStarted(held.item, "", "", (), None, limits, held.usd))
        await recorder.commit()
        payer = state.tenant, state.user, state.agent, state.run
        hold = Hold(held.id, *payer, bound, 0, bound, recorder.writer, recorder.position)
        for rounds in count(1):
            grant = await self._budget.reserve(hold)
            if grant.decision == "granted":
                break
            if grant.decision == "refused":
                with reachable():
                    await self._pool.execute(_CLOSE, state.run, timedelta(0))
                raise BudgetExceeded(grant.reason)
            await asyncio.sleep(backoff(rounds, first=0.02, cap=1.0))
        recorder.record(facts.ModelRequested(1, held))
        await recorder.commit()

    async def _end(self, recorder: Recorder, outcome: facts.Fact) -> None:
        recorder.record(outcome)
        async with asyncio.timeout(_STEP_SECONDS):
            await recorder.commit()
        with reachable():
            await self._pool.execute(_CLOSE, recorder.state.run, self._retention)

    async def tidy(self) -> None:
        """Close the calls that a crash left open, and remove settled journals past retention."""
        with reachable():
            while due := await self._pool.fetch(_DUE, _PAGE):
                for run, tenant, is_open in due:
                    entries = await self._journal.read(tenant, run)
                    if is_open and entries:
                        await self._close(entries)
                    elif not await self._remove(tenant, run, entries):
                        return

    async def end_calls(self, whose: Erase) -> list[str]:
        """For an erasure: close the user's calls, and list their journals for it to remove."""
        tenant, user = whose.tenant, whose.user
        with reachable():
            for (run,) in await self._pool.fetch(f"{_THEIRS} AND is_open", tenant, user):
                if entries := await self._journal.read(tenant, run):
                    await self._close(entries)
            if await self._pool.fetchval(f"{_THEIRS} AND is_open", tenant, user):
                raise Unavailable("An embedding call has yet to end.")
            closed = await self._pool.fetch(f"{_THEIRS} AND NOT is_open", tenant, user)
        return [run for (run,) in closed]

    async def forget_calls(self, runs: list[str]) -> int:
        """Once their journals are gone."""
        with reachable():
            await self._pool.execute("DELETE FROM metered_calls WHERE run = ANY ($1)", runs)
        return len(runs)

    async def _close(self, entries: list[Entry]) -> None:
        """The append fences out the caller, should it be only frozen."""
        recorder = Recorder.over(self._journal, entries)
        state = recorder.state
        if state.ordinal == 1:
            held = Held(state.run, to_usd(0), "embedding", state.started.model)
            recorder.record(facts.ModelFailed(_ABANDONED, _free(held)))
        recorder.close_loose_ends()
        with suppress(Fenced):  # It is looked at again.
            await recorder.commit()
            await self._pool.execute(_CLOSE, state.run, self._retention)

    async def _remove(self, tenant: str, run: str, entries: list[Entry]) -> bool:
        if entries:
            partition = subjects.partition_of(run, self._bus.settings.storage.partitions)
            if (await self._settled(0)).get(partition, 0) < entries[-1].position:
                return False
            stream, subject = self._journal.locate(tenant, run)
            await self._bus.api(f"STREAM.PURGE.{stream}", {"filter": subject})
        await self._pool.execute("DELETE FROM metered_calls WHERE run = $1", run)
        return True


def _free(held: Held) -> Charge:
    return Charge(held.id, to_usd(0), held.kind, held.item)
