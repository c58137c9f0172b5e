"""What the gateway and its operators do, each derived from the journal and none of it faulty."""

from msgspec import structs

from tailrace.engine.children import beginning
from tailrace.engine.decide import DEADLINE_PASSED
from tailrace.engine.endings import inheritance
from tailrace.engine.fold import replay
from tailrace.engine.state import RunState
from tailrace.recorder import Recorder
from tailrace_schemas import facts
from tailrace_schemas.errors import ErrorCode, ErrorInfo

STALL_SECONDS = 12.0
_CLOCK_SKEW = 1.0
_MOST_CONTINUATIONS = 2


class Gateway:
    def __init__(self, world):
        self._world = world
        self._loop = world.loop
        self._dice = world.dice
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
        if accepted.deadline is not None:
            self._loop.outside(self._until(accepted.deadline), self._end, run, DEADLINE_PASSED)

    def follow(self, events):
        last, later = events[-1], self._loop.outside
        run, fact = last.run, last.data
        if timer := self._stall_timers.pop(run, None):
            timer.cancel()
        match fact:
            case facts.RunResult(parent=str(parent)):
                later(0.002, self._change, parent, lambda r: r.record(facts.ChildFinished(fact)))
                return
            case facts.RunResult():
                if (
                    fact.error
                    and run.count("+") < _MOST_CONTINUATIONS
                    and self._dice.random() < 0.6
                ):
                    later(self._dice.a_while(), self._continue, run)
                return
            case facts.RunReleased(reason="children"):
                later(0.002, self._begin_children, run)
            case facts.RunReleased(until=None):
                later(self._dice.a_while(), self._look, run, last.ordinal)
            case facts.RunReleased():
                self._wake(last, after=self._until(fact.until))
            case (
                facts.RunAccepted()
                | facts.RunMoved()
                | facts.ToolResolved()
                | facts.ChildFinished()
            ):
                self._wake(last, after=0.0)
            case _:
                self._stall_timers[run] = later(STALL_SECONDS, self._change, run, self._unstall)
        # An answer that nobody acts on until the run is continued is a case worth meeting often.
        tries = 6 if type(fact) is facts.ToolResolved else 1
        if any(self._dice.fault("cancel") for _ in range(tries)):
            cancelled = ErrorInfo(ErrorCode.CANCELLED, "Cancelled.")
            later(self._dice.choice((0.0, 0.005, 0.3)), self._end, run, cancelled)
        if type(fact) is facts.RunReleased and self._dice.fault("move"):
            later(self._dice.a_while(), self._change, run, _move)

    def _until(self, moment):
        return max(0.0, (moment - self._loop.now()).total_seconds())

    def _wake(self, event, after):
        for _ in range(1 + self._dice.fault("wake duplicated")):
            delay = self._dice.a_while() if self._dice.fault("wake delayed") else 0.002
            self._loop.outside(after + delay, self._world.queue.publish, event.run, event.ordinal)

    def _change(self, run, act):
        world = self._world
        recorder = world.recorder_over(world.journal.runs[run])
        before = recorder.state.ordinal
        if recorder.state.result is None:
            act(recorder)
        if recorder.state.ordinal > before:
            _commit_now(recorder)
            if not self._dice.fault("eviction lost"):
                for runner in world.runners:
                    self._loop.outside(0.002, runner.soon, runner.evict, run, before + 1)

    def _begin_children(self, run):
        parent = replay(self._world.journal.events(run))
        for child in parent.live_children():
            if child.run not in self._world.journal.runs:
                _, (accepted,) = beginning(parent, child, "default")
                self.accept(child.run, accepted)

    def _end(self, run, error):
        """Children end first, so that their parent's result holds their cost."""
        children = replay(self._world.journal.events(run)).live_children()
        if not children:
            self._change(run, lambda recorder: recorder.end(error=error))
            return
        self._begin_children(run)
        for child in children:
            self._end(child.run, error)
        self._loop.outside(0.003, self._end, run, error)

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
            if self._dice.fault("person fails the run"):
                recorder.end(error=ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, "Failed by a person."))
            elif not happened and too_early > 0:
                self._loop.outside(too_early + 0.001, self._look, run, parked_at)
            else:
                recorder.record(facts.ToolResolved(call.index, call.call.name, happened, "", "me"))

        self._change(run, answer)

    def _continue(self, run):
        self._world.seen["run continued"] += 1
        past = [event.data for event in self._world.journal.events(run)]
        self.accept(f"{run}+", structs.replace(past[0], origin=run, deadline=None), past)


def _move(recorder):
    if recorder.state.claim is None:
        recorder.record(facts.RunMoved("operator"))


def _commit_now(recorder):
    """The gateway's append is one step here; a runner's can still land on either side of it."""
    recorder._journal.store(recorder._pending, recorder.position)
