"""The promises, checked against the witnesses' records."""

from collections import Counter

from tailrace.engine.fold import replay
from tailrace_schemas import facts
from tailrace_schemas.conversation import Reply, ToolResult
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.money import to_nanos

MOST_KILLS = {"kills in the tool": 8, "kills in authorize": 23}
_TAKEOVERS = "crash", "freeze", "drain", "heartbeats lost"


class Audit:
    """Each broken promise is noted, not raised: the driver would catch an exception."""

    def __init__(self, world):
        self._world = world
        self.broken = {}
        self._open_holds = {}
        self._charged = Counter()
        self._results = {}

    def require(self, holds, promise, *details):
        if not holds:
            time = f"at {self._world.loop.time():.3f} s"
            self.broken.setdefault(promise, " ".join(map(str, (*details, time))))

    def first_time(self, tool, item):
        self.require(
            (tool, item) not in self._world.receiver.done, "no repeated effect", tool, item
        )

    def money(self, run):
        world = self._world
        bill, ledger = world.bill.by_run, world.ledger
        self.require(bill.total() <= ledger.committed(), "the ledger covers the bill")
        self.require(ledger.committed() <= ledger.ceiling, "the shared ceiling holds")
        root = self._root_of(run)
        tree = sum(usd for each, usd in bill.items() if self._root_of(each) == root)
        self.require(tree <= world.ceiling_of(root), "a run's ceiling holds", run)

    def _root_of(self, run):
        return self._world.journal.runs[run][0].events[0].data.root or run

    def conversation(self, messages):
        owed = []
        for message in messages:
            if type(message) is ToolResult:
                self.require(owed[:1] == [message.call_id], "calls and results pair", message)
                owed = owed[1:]
            else:
                self.require(not owed, "calls and results pair", owed)
                owed = [call.id for call in message.calls] if type(message) is Reply else []
        self.require(type(messages[-1]) is not Reply and not owed, "calls and results pair", owed)

    def replays_to(self, recorder):
        entries = self._world.journal.runs[recorder.state.run][: recorder.position]
        replayed = replay(event for entry in entries for event in entry.events)
        self.require(replayed == recorder.state, "replay gives the live state", replayed.run)

    def event(self, event):
        run, fact, world = event.run, event.data, self._world
        self.require(run not in self._results, "nothing follows the result", event.id)
        if held := facts.held_in(fact):
            self.require(held.id in world.ledger.holds, "a journaled hold is in the ledger", held)
            self._open_holds[held.id] = run, to_nanos(held.usd)
            holding = sum(usd for owner, usd in self._open_holds.values() if owner == run)
            within = self._charged[run] + holding <= world.ceiling_of(run)
            self.require(within, "a run's ceiling holds", event.id)
        elif charge := facts.charge_in(fact):
            _, held_usd = self._open_holds.pop(charge.hold, (run, -1))
            self.require(to_nanos(charge.usd) <= held_usd, "a hold is charged once", event.id)
            self._charged[run] += to_nanos(charge.usd)
        elif type(fact) is facts.ChildFinished:
            self._charged[run] += to_nanos(fact.result.cost_usd)
        elif type(fact) is facts.RunReleased and fact.reason == "outcome_unknown":
            intent = replay(world.journal.events(run)).unknown_call().intent
            could_not = intent.idempotency_key in world.receiver.could_not_tell
            needed = could_not or world.agent.tools.get(intent.tool).reconciler is None
            self.require(needed, "no person is needed where reconcile works", event.id)
        elif type(fact) is facts.RunResult:
            self._results[run] = fact
            self._result(run, fact)

    def _result(self, run, result):
        world = self._world
        self.require(to_nanos(result.cost_usd) == self._charged[run], "a result states its cost")
        for effect in result.effects:
            true = world.receiver.has(effect.idempotency_key) if effect.status == "done" else True
            self.require(true, "an effect reported as done happened", run, effect)
            known = effect.status == "done" or result.error is not None
            self.require(known, "a completed run leaves nothing unknown", run, effect)
        code = result.error.code if result.error else None
        self.require(code is not ErrorCode.AGENT_ERROR, "the driver raises nothing", result.error)
        if code is ErrorCode.RUNNER_CRASHED and result.task_id != "killer":
            unlucky = any(world.dice.faults[fault] for fault in _TAKEOVERS)
            self.require(unlucky, "a killer's neighbours do not fail", run)

    def at_the_end(self, came_to_rest):
        world = self._world
        self.require(came_to_rest, "everything comes to rest")
        self.require(
            not world.loop.errors, "the driver raises nothing", *map(repr, world.loop.errors)
        )
        for run in world.journal.runs:
            self.require(run in self._results, "every run has a result", run)
        self.require(not self._open_holds, "a hold is charged once", *self._open_holds)
        self.require(not world.ledger.holds, "every hold ends", *world.ledger.holds)
        for run, result in self._results.items():
            listed = {effect.idempotency_key for effect in result.effects}
            for sender, key in world.receiver.requested:
                if run.startswith(sender):  # A continuation answers for its origins too.
                    self.require(key in listed, "no effect is left out of a result", run, key)
        if world.killer:
            killers = sum(self._root_of(run).startswith("killer") for run in world.journal.runs)
            chances = killers + sum(world.dice.faults.values())
            bounded = world.kills <= MOST_KILLS[world.killer] * chances
            self.require(bounded, "a run that kills its runner is stopped", world.kills, "kills")
