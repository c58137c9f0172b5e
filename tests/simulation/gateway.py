"""What the gateway and its operators do, each derived from the journal.

Trees are begun, gathered and ended by the gateway's own code, over the faulty network.
"""

import contextvars
from types import SimpleNamespace

from msgspec import structs

from tailrace.engine.approvals import as_time_passes, next_due
from tailrace.engine.decide import DEADLINE_PASSED
from tailrace.engine.endings import inheritance
from tailrace.engine.fold import replay
from tailrace.engine.state import RunState
from tailrace.engine.undoing import was_undone
from tailrace.ports import Fenced
from tailrace.recorder import Recorder
from tailrace_gateway.trees import Trees
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.errors import ErrorCode, ErrorInfo

STALL_SECONDS = 12.0
_CLOCK_SKEW = 1.0
_MOST_CONTINUATIONS = 2
_CANCELLED = ErrorInfo(ErrorCode.CANCELLED, "Cancelled.")
_FAILED = ErrorInfo(ErrorCode.FAILED_BY_OPERATOR, "Failed.")
_GIVEN_UP = ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, "Failed by a person.")


class SimulatedTrees(Trees):
    """It is its own journal and catalogue."""

    def __init__(self, world):
        self._world = world
        self._journal = self._catalogue = self

    async def find(self, tenant, agent):
        return SimpleNamespace(pool="default", spec=self._world.agent.spec)

    async def last(self, tenant, run):
        return next(reversed(await self._read(tenant, run)), None)

    def _read(self, tenant, run):
        return self._world.network.trip(lambda: self._world.journal.runs.get(run, [])[:])

    def _recorder_of(self, state):
        world = self._world
        return Recorder(world.journal, state, clock=world.loop, rng=world.dice)

    async def _amend(self, tenant, run, act):
        while True:
            entries = await self._read(tenant, run)
            recorder, written = self._world.recorder_over(entries), [entries[-1].events[-1]]
            recorder.on_commit = written.extend
            try:
                await act(recorder, written[0].time)
                await recorder.commit()
            except Fenced:
                continue
            if len(written) > 1:
                self._world.gateway.evict(run, written[1].ordinal)
            return written[-1].data


class Gateway:
    def __init__(self, world):
        self._world = world
        self._loop = world.loop
        self._dice = world.dice
        self._trees = SimulatedTrees(world)
        self._stall_timers = {}

    def accept(self, run, accepted, past=None):
        world = self._world
        state = RunState("acme", "", run, world.agent.name, "", "1")
        recorder = Recorder(world.journal, state, clock=self._loop, rng=self._dice)
        recorder.record(accepted)
        if past is not None:
            for fact in [*inheritance(past), facts.RunMoved("operator")]:
                recorder.record(fact)
        _commit_now(recorder)

    def follow(self, events):
        last, later, dice = events[-1], self._loop.outside, self._dice
        run, fact = last.run, last.data
        if timer := self._stall_timers.pop(run, None):
            timer.cancel()
        if events[0].ordinal == 1 and (deadline := events[0].data.deadline):
            later(self._until(deadline), self._end, run, DEADLINE_PASSED)
        match fact:
            case facts.RunResult(parent=str(parent)):
                later(0.002, self._chore, self._trees.reconcile, "acme", parent)
                return
            case facts.RunResult():
                if fact.error and run.count("+") < _MOST_CONTINUATIONS and dice.random() < 0.6:
                    later(dice.a_while(), self._continue, run)
                return
            case facts.RunReleased(reason="children"):
                later(0.002, self._chore, self._trees.reconcile, "acme", run)
            case facts.RunReleased(until=None):
                later(dice.a_while(), self._look, run, last.ordinal)
            case facts.RunReleased():
                self._wake(last, after=self._until(fact.until))
            case Approval(status="pending"):
                # The leader's timer can be late, and then only the clock refuses a late answer.
                late = dice.a_while() if dice.fault("timer late") else 0.001
                later(self._until(next_due(fact)) + late, self.change, run, _pass_time)
                if not fact.notices:
                    self._world.approver.hear_of(fact)
            case (
                facts.RunAccepted()
                | facts.RunMoved()
                | facts.RunUndoing()
                | facts.ToolResolved()
                | facts.ChildFinished()
                | Approval()
            ):
                self._wake(last, after=0.0)
            case _:
                self._stall_timers[run] = later(STALL_SECONDS, self.change, run, self._unstall)
        self._meddle(run, fact)

    def _meddle(self, run, fact):
        later, dice = self._loop.outside, self._dice
        root, soon = self._world.root_of(run), (0.0, 0.005, 0.3)
        # An answer that nobody acts on until the run is continued is a case worth meeting often.
        tries = 6 if type(fact) is facts.ToolResolved else 1
        if any(dice.fault("cancel") for _ in range(tries)):
            later(dice.choice(soon), self._end, dice.choice((run, root)), _CANCELLED)
        if any(dice.fault("operator fails the run") for _ in range(tries)):
            self._world.audit.left_as_they_are.add(root)
            later(dice.choice(soon), self._end, root, _FAILED, False)
        if type(fact) in (facts.RunReleased, Approval) and dice.fault("move"):
            later(dice.a_while(), self.change, run, _move)

    def _until(self, moment):
        return max(0.0, (moment - self._loop.now()).total_seconds())

    def _wake(self, event, after):
        for _ in range(1 + self._dice.fault("wake duplicated")):
            delay = self._dice.a_while() if self._dice.fault("wake delayed") else 0.002
            self._loop.outside(after + delay, self._world.queue.publish, event.run, event.ordinal)

    def change(self, run, act):
        world = self._world
        recorder = world.recorder_over(world.journal.runs[run])
        before = recorder.state.ordinal
        if recorder.state.result is None:
            act(recorder)
        if recorder.state.ordinal > before:
            _commit_now(recorder)
            self.evict(run, before + 1)

    def evict(self, run, ordinal):
        if not self._dice.fault("eviction lost"):
            for runner in self._world.runners:
                self._loop.outside(0.002, runner.soon, runner.evict, run, ordinal)

    def _chore(self, work, *args):
        """If the gateway dies part way, the next leader or the caller does it all again."""
        task = self._loop.create_task(work(*args), context=contextvars.Context())
        task.add_done_callback(self._note_failure)
        if self._dice.fault("gateway crash"):
            self._loop.outside(self._dice.uniform(0, 0.05), task.cancel)
            self._loop.outside(self._dice.a_while(), self._chore, work, *args)

    def _note_failure(self, task):
        if not task.cancelled() and task.exception():
            self._loop.errors.append(task.exception())

    def _end(self, run, error, undo=True):
        async def act(recorder, _):
            await self._trees.end(recorder, error, undo=undo)

        self._chore(self._trees._amend, "acme", run, act)

    def _unstall(self, recorder):
        recorder.record(facts.RunReleased("stalled", self._loop.now()))

    def _look(self, run, parked_at):
        """A person looks at the receiver once the call's deadline is past, and tells the truth."""

        def answer(recorder):
            if recorder.state.ordinal != parked_at:
                return
            call = recorder.state.unknown_call()
            happened = self._world.receiver.has(call.intent.idempotency_key)
            too_early = (call.intent.deadline - self._loop.now()).total_seconds() + _CLOCK_SKEW
            if not happened and too_early > 0:
                self._loop.outside(too_early + 0.001, self._look, run, parked_at)
            elif self._dice.fault("person fails the run"):
                recorder.fail(_GIVEN_UP, given_up=call.index)
            else:
                recorder.record(facts.ToolResolved(call.index, call.call.name, happened, "", "me"))

        self.change(run, answer)

    def _continue(self, run):
        events = self._world.journal.events(run)
        if was_undone(replay(events)):
            return
        self._world.seen["run continued"] += 1
        past = [event.data for event in events]
        self.accept(f"{run}+", structs.replace(past[0], origin=run, deadline=None), past)


def _pass_time(recorder):
    state = recorder.state
    while state.asking and (changed := as_time_passes(state.asking, recorder.clock.now())):
        recorder.record(changed)


def _move(recorder):
    if recorder.state.claim is None and not recorder.state.live_children():
        recorder.close_loose_ends()
        recorder.record(facts.RunMoved("operator"))


def _commit_now(recorder):
    """This append is one step; a runner's can still land on either side of it."""
    recorder._journal.store(recorder._pending, recorder.position)
