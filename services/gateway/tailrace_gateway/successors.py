"""New runs that begin with a copy of another's past: continuations and forks."""

import secrets
from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs

from tailrace.bus.journal import JetStreamJournal
from tailrace.door import deadline_after, screen
from tailrace.engine.endings import inheritance
from tailrace.engine.forks import before_step, later_writes
from tailrace.engine.state import RunState
from tailrace.engine.undoing import was_undone
from tailrace.errors import Conflict, RequestError
from tailrace.guards import restore
from tailrace.ports import Fenced, Guardrail
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace_gateway.capacity import Capacity
from tailrace_gateway.catalogue import Catalogue
from tailrace_gateway.erasures import Erasures
from tailrace_gateway.identity import Caller
from tailrace_gateway.intake import impatiently
from tailrace_gateway.watching import read_run
from tailrace_schemas import facts, names
from tailrace_schemas.api import Continuation, Fork
from tailrace_schemas.facts import Fact
from tailrace_schemas.task import RunBudget


class Successors:
    def __init__(
        self,
        journal: JetStreamJournal,
        guardrail: Guardrail,
        catalogue: Catalogue,
        capacity: Capacity,
        erasures: Erasures,
    ) -> None:
        self._journal = journal
        self._guardrail = guardrail
        self._catalogue = catalogue
        self._capacity = capacity
        self._erasures = erasures

    async def continue_run(self, by: Caller, run: str, wanted: Continuation) -> str:
        """A run has one continuation at most: two would each make its next write."""
        old, past = await self._origin(by, run)
        if old.result is None or old.result.status == "completed" or not old.accepted.pool:
            raise Conflict(f"{run} cannot be continued: only a run that began and failed can.")
        if old.lacks_its_turn:
            raise Conflict(f"{run} ended before its turn in its session. Send the task anew.")
        if was_undone(old):
            raise Conflict(
                f"{run} has undone its effects, so its conversation is no longer true. "
                "Fork it from a step before them, or send the task anew."
            )
        new = names.run_id("continues", run)
        recorder = await self._copy(by, old, new, past, wanted.budget, old.accepted.session)
        recorder.record(facts.RunMoved(by.name))
        return await _stored(recorder)

    async def fork(self, by: Caller, run: str, wanted: Fork) -> str:
        """It takes no part in its origin's session."""
        old, past = await self._origin(by, run)
        if old.setup is None:
            raise Conflict(f"{run} has not begun, so it has no step to fork.")
        last = old.steps + 1
        step = last if wanted.step is None else wanted.step
        if step > last:
            raise RequestError(f"{run} can be forked at steps 1 to {last}.")
        self._catalogue.require_models(filter(None, [wanted.model]))
        about = self._guardrail, old.tenant, old.agent
        message, verdict = await screen(*about, "input", wanted.message)
        instructions, _ = await screen(*about, "context", wanted.instructions)
        new = names.run_id("forks", run, wanted.id or secrets.token_hex(16))
        masked = old.accepted.masked or bool(verdict.placeholders)
        old.accepted = structs.replace(old.accepted, masked=masked)
        recorder = await self._copy(by, old, new, before_step(past, step), wanted.budget, None)
        _require_forkable(old, recorder.state, step, message)

        def restored(text: str, is_json: bool) -> str:
            return restore(text, old.placeholders, is_json)

        later = later_writes(old, recorder.state, restored)
        recorder.record(facts.RunForked(step, by.name, message, wanted.model, instructions, later))
        return await _stored(recorder)

    async def _origin(self, by: Caller, run: str) -> tuple[RunState, list[Fact]]:
        entries = await read_run(self._journal, by.tenant, run)
        old = Recorder.over(self._journal, entries).state
        if old.accepted.parent is not None:
            raise Conflict(f"{run} is a child run. Use {old.accepted.root} instead.")
        by.require_agent(old.agent)
        await self._erasures.require_none(old.tenant, old.user)
        return old, inheritance(event.data for entry in entries for event in entry.events)

    async def _copy(
        self,
        by: Caller,
        old: RunState,
        new: str,
        past: Sequence[Fact],
        budget: RunBudget | None,
        session: str | None,
    ) -> Recorder:
        agent = await self._catalogue.find(old.tenant, old.agent)
        await self._capacity.make_room(old.tenant, new, 0)
        state = RunState(old.tenant, old.user, new, old.agent, old.traceparent, agent.spec.version)
        recorder = Recorder(self._journal, state)
        recorder.record(
            structs.replace(
                old.accepted,
                pool=agent.pool,
                origin=old.run,
                asked_at=old.asked_at,
                stepped=False,  # Whoever advanced the old run knows nothing of this one.
                session=session,
                principal=by.principal,
                scopes=by.shared(old.accepted.scopes),
                budget_usd=budget.usd if budget else old.accepted.budget_usd,
                deadline=deadline_after(SYSTEM_CLOCK.now(), agent.spec.timeout),
            )
        )
        for fact in past:
            recorder.record(fact)
        return recorder


def _require_forkable(old: RunState, fork: RunState, step: int, message: str | None) -> None:
    if fork.calls:
        raise Conflict(f"The calls of step {step - 1} have not all ended. Fork at that step.")
    if fork.answer is not None and message is None:
        raise RequestError(f"{old.run} had answered by then. Give a message, or an earlier step.")
    for key, effect in fork.effects.items():
        if old.effects.get(key, effect).status != effect.status:
            raise Conflict(
                f"{effect.tool} came before step {step}, and has since been undone. "
                "Fork from a step before it."
            )


async def _stored(recorder: Recorder) -> str:
    with suppress(Fenced):  # It was asked for before.
        async with impatiently():
            await recorder.commit()
    return recorder.state.run
