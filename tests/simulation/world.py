"""One schedule: a few tasks, a few runners, and whatever faults the seed brings."""

import logging
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

import msgspec

from tailrace.recorder import Recorder
from tailrace_schemas import facts
from tailrace_schemas.approvals import Approval
from tailrace_schemas.events import type_of
from tailrace_schemas.money import to_nanos
from tests.simulation import agents
from tests.simulation.approver import Approver
from tests.simulation.audit import MOST_KILLS, Audit
from tests.simulation.chance import Dice, Network
from tests.simulation.gateway import Gateway
from tests.simulation.loop import EPOCH, VirtualLoop
from tests.simulation.runners import Queue, Runner
from tests.simulation.stores import Guardrail, Journal, Keys, Ledger
from tests.simulation.witnesses import CENT, Bill, Provider, Receiver, call_of, delegation_of

_MOST_STEPS = 100_000


@dataclass(frozen=True)
class Plan:
    """What a test fixes, in place of leaving it to the seed."""

    faults: dict[str, float] | None = None
    killer: str | None = None
    killer_books: bool = False
    """Before it kills, it does something that has an undo."""
    tight_limits: bool = True
    warm: float = 0.5
    """The chance that a new runner already takes the instant tool to be instant."""


ANYTHING = Plan()


class World:
    def __init__(self, seed, plan):
        self.seed, self.plan = seed, plan
        self.loop = VirtualLoop()
        self.dice = dice = Dice(seed)
        dice.choose_faults(plan.faults)
        self.seen = Counter()
        self.trace = []
        self.network = Network(self.loop, dice)
        self.audit = Audit(self)
        self.journal, self.keys, self.guardrail = Journal(self), Keys(self), Guardrail(self)
        self.ledger = Ledger(self, self._rarely(dice.randint(6, 30), 10_000) * CENT)
        self.bill, self.receiver, self.approver = Bill(self), Receiver(self), Approver(self)
        self.provider = Provider(self, window=self._rarely(450, None, chance=0.1))
        self.fallbacks = dice.choice(((), ("spare",)))
        self.queue, self.gateway = Queue(self), Gateway(self)
        self.processes, self.runners = [], []

        self.killer = plan.killer or self._rarely(dice.choice(list(MOST_KILLS)), None, chance=0.02)
        self.kills = 0
        # Few tools in a schedule, so that its runs meet on the same business keys.
        self._writes = [dice.choice(agents.KEYED), dice.choice(agents.WRITES)]
        self._is_long = self._rarely(True, False, chance=0.4)
        if self._is_long:
            self._writes = [*dice.sample(agents.UNDOABLE, 2), dice.choice(agents.ASKING)]
        booking = [agents.BOOKING] * plan.killer_books
        self.agent = agents.agent_with(*self._writes, *booking)
        self.scripts, self.doomed = {}, set()
        for number in range(dice.choice((1, 2, 2, 3))):
            self._submit(f"run{number}", self._script(f"run{number}"))
        if self.killer:
            first = [(call_of("killer.0.0", each.name, "killer.0.0"),) for each in booking]
            self._submit("killer", [*first, (call_of("0", "instant", self.killer),)])
        for _ in range(dice.choice((1, 2, 2, 3))):
            Runner(self)

    def _rarely(self, rare, usual, chance=0.2):
        return rare if self.dice.random() < chance and self.plan.tight_limits else usual

    def _script(self, task):
        """A call's place begins with its task's name, and a child's name with its call's place."""
        if self._is_long and self.dice.random() < (0.2 if "/" in task else 0.5):
            self.doomed.add(task)  # In place of its answer, its model rejects the request.
        lengths = (2, 2, 3) if self._is_long and "/" not in task else (1, 1, 2)
        return [self._turn(f"{task}.{turn}") for turn in range(self.dice.choice(lengths))]

    def _turn(self, place):
        if self.dice.random() < 0.05:  # They hold money at the same time.
            return tuple(call_of(f"{place}.{index}", "read_paid", place) for index in range(3))
        width = self.dice.choice((1, 1, 1, 1, 2, 2, 3, 4))
        return tuple(self._call(f"{place}.{index}") for index in range(width))

    def _call(self, place):
        """The item names the operation: one for all runs if the tool has a key, else this call."""
        roll = self.dice.random()
        if roll < 0.02:
            return call_of(place, "no_such_tool", place)
        if self._is_long and roll < (0.22, 0.14, 0.04, 0)[place.count("/")]:
            tasks = [f"{place}/{child}" for child in range(self.dice.choice((1, 1, 2, 3)))]
            self.scripts |= {task: self._script(task) for task in tasks}
            return delegation_of(place, self.dice.choice(agents.DELEGATES).name, tasks)
        tool = self.dice.choice(agents.READS if roll < 0.35 else self._writes)
        return call_of(place, tool.name, "shared" if tool.key else place)

    def _submit(self, run, script):
        dice, self.scripts[run] = self.dice, script
        at = dice.choice((0.0, 0.0, 0.02, 4.0))
        accepted = facts.RunAccepted(
            task_id=run,
            task_source="simulation",
            pool="default",
            input=run,
            models=self._rarely(("peer",), (), chance=0.1),
            budget_usd=self._rarely(f"0.{dice.randint(4, 14):02}", "5.00"),
            deadline=self._rarely(EPOCH + timedelta(seconds=at + dice.a_while()), None, 0.1),
        )
        self.loop.outside(at, self.gateway.accept, run, accepted)

    def accepted(self, run):
        return self.journal.runs[run][0].events[0].data

    def root_of(self, run):
        return self.accepted(run).root or run

    def ceiling_of(self, run):
        return to_nanos(self.accepted(run).budget_usd)

    def recorder_over(self, entries):
        return Recorder.over(self.journal, entries, clock=self.loop, rng=self.dice)

    def appended(self, events):
        self.trace += events
        for event in events:
            self.audit.event(event)
            if type(event.data) is facts.ModelRequested:
                self.provider.senders[event.data.checksum] = event.run
        if events[0].ordinal > 1:  # What a continuation copies was counted in its origin.
            self.seen.update(filter(None, (_outcome(event.data) for event in events)))
        elif (accepted := events[0].data).parent and accepted.origin:
            self.seen[f"child taken up: {type(events[-1].data).__name__}"] += 1
        self.ledger.follow(events)
        self.gateway.follow(events)


def _outcome(fact):
    match fact:
        case facts.RunResult():
            return f"run ended: {fact.error.code if fact.error else 'completed'}"
        case facts.RunReleased():
            return f"run released: {fact.reason}"
        case Approval():
            change = type_of(fact).split(".")[2]
            return f"approval {change}: {'edited' if fact.edited else fact.status}"
        case facts.RunUndoing(given_up=int()):
            return "call given up while undoing"
        case facts.ToolFinished(outcome="ok") if fact.tool.startswith("undo_"):
            return f"undone: by {fact.by}"
        case facts.ToolFinished():
            return f"tool {fact.outcome}: {'runner lost' if fact.lost else f'by {fact.by}'}"
        case facts.ToolStarted(alone=True):
            return "tool run alone"
        case facts.ToolStarted() if "undo" not in fact.tool:
            return f"intent: {fact.tool}"
        case facts.ModelFailed(lost=True):
            return "model call lost"
        case facts.ModelSwitched() | facts.ResultsStored() | facts.HistoryCompacted():
            return type(fact).__name__
        case facts.ChildFinished(result):
            return f"child {result.status}"
        case facts.OutputRejected():
            return "answer repaired"


@dataclass(frozen=True)
class Report:
    seed: int
    broken: dict[str, str]
    faults: Counter
    seen: Counter
    trace: list

    def __str__(self):
        return "\n".join(
            [
                f"Seed {self.seed} broke:",
                *(f"  {promise}: {details}" for promise, details in self.broken.items()),
                f"Faults: {dict(self.faults)}",
                *map(_line, self.trace),
                f"To repeat it: python -m tests.simulation --seed {self.seed} --schedules 1",
            ]
        )


def _line(event):
    fact = msgspec.json.encode(event.data).decode()[:300]
    seconds = (event.time - EPOCH).total_seconds()
    return f"{seconds:8.3f} {event.id:11} {event.writer[:4]} {type(event.data).__name__} {fact}"


def simulate(seed, plan=ANYTHING):
    log = logging.getLogger("tailrace")
    was_disabled, log.disabled = log.disabled, True
    world = World(seed, plan)
    try:
        try:
            world.audit.at_the_end(world.loop.run_until_quiet(_MOST_STEPS))
        except Exception as error:  # From the engine, where the gateway uses it.
            world.audit.require(False, "the engine raises nothing", repr(error))
        audit, dice = world.audit, world.dice
        return Report(seed, {**audit.broken}, dice.faults.copy(), world.seen.copy(), world.trace)
    finally:
        world.loop.unwind(world.processes)
        log.disabled = was_disabled
