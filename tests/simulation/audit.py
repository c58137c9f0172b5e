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
        self.left_as_they_are = set()
        """Roots that an operator failed, which undoes nothing."""
        self._undoing = set()

    def require(self, holds, promise, *details):
        if not holds:
            time = f"at {self._world.loop.time():.3f} s"
            self.broken.setdefault(promise, " ".join(map(str, (*details, time))))

    def first_time(self, tool, item):
        self.require(
            (tool, item) not in self._world.receiver.done, "no repeated effect", tool, item
        )

    def permitted(self, tool, ctx, item):
        world = self._world
        if tool.name.endswith("_asks"):
            call = world.accepted(ctx.run_id).task_id, tool.name, item
            self.require(call in world.approver.allowed, "no call without its approval", *call)
        earlier = world.receiver.effects.get(ctx.idempotency_key)
        self.require(not earlier or earlier.item == item, "a key names one operation", item)

    def in_reverse(self, latest):
        """Siblings' effects have no order, and keyed ones may be another run's."""
        for other in self._world.receiver.effects.values():
            above, below = sorted(f"{each.script}." for each in (latest, other))
            if below.startswith(above) and not (latest.tool.key or other.tool.key):
                too_soon = other.at < latest.at < (other.undone_at or -1)
                self.require(not too_soon, "effects are undone in reverse", other.item, latest.item)

    def money(self, run):
        world = self._world
        bill, ledger = world.bill.by_run, world.ledger
        self.require(bill.total() <= ledger.committed(), "the ledger covers the bill")
        self.require(ledger.committed() <= ledger.ceiling, "the shared ceiling holds")
        root = world.root_of(run)
        tree = sum(usd for each, usd in bill.items() if world.root_of(each) == root)
        self.require(tree <= world.ceiling_of(root), "a run's ceiling holds", run)

    def _answers_for(self, run):
        """Itself, the runs below it, and those whose past any of them copies."""
        world, found = self._world, [run]
        for each in found:
            below = [other for other in world.journal.runs if world.accepted(other).parent == each]
            found += {world.accepted(each).origin, *below} - {None, *found}
        return found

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
            call = replay(world.journal.events(run)).unknown_call()
            tool = world.agent.tools.get(call.call.name)
            could_not = call.intent.idempotency_key in world.receiver.could_not_tell
            needed = could_not or (tool.undoer if call.undoes else tool).reconciler is None
            self.require(needed, "no person is needed where reconcile works", event.id)
        elif type(fact) is facts.RunUndoing:
            self._undoing.add(world.root_of(run))
        elif type(fact) is facts.RunResult:
            self._results[run] = fact
            self._result(run, fact)

    def _result(self, run, result):
        world = self._world
        self.require(to_nanos(result.cost_usd) == self._charged[run], "a result states its cost")
        for effect in result.effects:
            true = world.receiver.has(effect.idempotency_key) if effect.status == "done" else True
            self.require(true, "an effect reported as done happened", run, effect)
            self._undone_if_owed(run, result, effect)
        below = [each for each in world.journal.runs if world.accepted(each).parent == run]
        self.require(self._results.keys() >= set(below), "no child outlives its parent", run)
        if result.error is None:
            of_children = {
                e.idempotency_key for c in self._answers_for(run)[1:] for e in self._left_by(c)
            }
            unknown = {e.idempotency_key for e in result.effects if e.status == "unknown"}
            self.require(unknown <= of_children, "a completed run leaves nothing unknown", run)
        code = result.error.code if result.error else None
        self.require(code is not ErrorCode.AGENT_ERROR, "the driver raises nothing", result.error)
        if code is ErrorCode.RUNNER_CRASHED and result.task_id != "killer":
            unlucky = any(world.dice.faults[fault] for fault in _TAKEOVERS)
            self.require(unlucky, "a killer's neighbours do not fail", run)

    def _left_by(self, run):
        """What a child that failed has reported."""
        result = self._results.get(run)
        return result.effects if result and result.error and result.parent else ()

    def _undone_if_owed(self, run, result, reported):
        world = self._world
        effect = world.receiver.effects.get(reported.idempotency_key)
        is_undone = effect is not None and effect.undone_at is not None
        if reported.status == "undone":
            self.require(is_undone, "an effect reported as undone was undone", run, reported)
        if reported.status != "done" or effect is None or effect.tool.key:
            return
        self.require(not is_undone, "an effect reported as done stands", run, reported)
        root = world.root_of(run)
        cut_short = any(root.startswith(each) for each in self.left_as_they_are & self._undoing)
        is_owed = result.error and effect.tool.undoer and root not in self.left_as_they_are
        if is_owed and not cut_short:
            self.require(effect.is_undo_refused, "a failed run undoes its effects", run, reported)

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
            senders = self._answers_for(run) if result.parent is None else [run]
            for sender, key in world.receiver.requested:
                effect = world.receiver.effects[key]
                is_gone = effect.tool.key and effect.undone_at  # Perhaps by another run.
                if sender in senders and not is_gone:
                    self.require(key in listed, "no effect is left out of a result", run, key)
        if world.killer:
            killers = sum(world.root_of(run).startswith("killer") for run in world.journal.runs)
            chances = killers + sum(world.dice.faults.values())
            bounded = world.kills <= MOST_KILLS[world.killer] * chances
            self.require(bounded, "a run that kills its runner is stopped", world.kills, "kills")
