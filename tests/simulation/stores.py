"""The journal, the key store, the guardrail and the ledger, as seen across the network."""

from collections import Counter

from tailrace.budget import GRANTED, judge_run_ceiling
from tailrace.errors import Unavailable
from tailrace.ports import Entry, Fenced, Versioned
from tailrace_schemas.checks import Verdict
from tailrace_schemas.facts import RunReleased, RunResult, charge_in, held_in
from tailrace_schemas.money import to_nanos
from tailrace_schemas.spending import Grant

_ALLOWED = Verdict("allow")
_SWEEP_SECONDS = 5.0


class Journal:
    def __init__(self, world):
        self._world = world
        self.runs = {}

    def events(self, run, after=0):
        return [event for entry in self.runs[run][after:] for event in entry.events]

    def store(self, events, after):
        entries = self.runs.setdefault(events[0].run, [])
        if after == len(entries):
            entries.append(Entry(after + 1, events))
            self._world.appended(events)
        elif entries[after].events != events:
            self._world.seen["append fenced"] += 1
            raise Fenced("Another writer has taken the run.")
        return after + 1

    def append(self, events, after):
        return self._world.network.call("append", self.store, events, after)

    def read(self, run):
        return self._world.network.trip(self._as_read, run)

    def _as_read(self, run):
        entries, dice = self.runs[run], self._world.dice
        if len(entries) > 1 and dice.fault("read lags"):  # From a leader that has been deposed.
            return entries[: dice.randrange(1, len(entries))]
        return entries[:]


class Keys:
    def __init__(self, world):
        self._network = world.network
        self._values = {}

    def get(self, key):
        return self._network.call("key read", self._values.get, key)

    def swap(self, key, value, revision):
        return self._network.call("swap", self._swap, key, value, revision)

    def _swap(self, key, value, revision):
        current = self._values.get(key)
        if revision != (current.revision if current else 0):
            return None
        self._values[key] = Versioned(value, revision + 1)
        return revision + 1


class _Service:
    def __init__(self, world):
        self._world = world
        self._back_at = 0.0

    def _require_up(self, outage):
        now, dice = self._world.loop.time(), self._world.dice
        if now >= self._back_at and dice.fault(outage):
            self._back_at = now + dice.a_while()
        if now < self._back_at:
            raise Unavailable(outage)


class Guardrail(_Service):
    async def check(self, check):
        self._require_up("guardrail outage")
        blocks = self._world.dice.fault("guard blocks")
        return await self._world.network.trip(lambda: Verdict("block") if blocks else _ALLOWED)


class Ledger(_Service):
    """One budget for all runs. The journal settles the holds it names; a sweeper ends the rest."""

    def __init__(self, world, ceiling):
        super().__init__(world)
        self.ceiling = ceiling
        self.holds = {}
        self.granted = {}
        self.spent = Counter()
        self._shared = Counter()

    def committed(self, run=None):
        """Spent plus held, by one run or by all."""
        held = sum(hold.amount for hold in self.holds.values() if run in (None, hold.run))
        return held + (self.spent[run] if run else self.spent.total())

    async def reserve(self, hold):
        self._require_up("ledger outage")
        return await self._world.network.call("reserve", self._judge, hold)

    def settle(self, charge):
        """Charges are read from the journal."""

    def _judge(self, hold):
        if hold.id in self.granted:
            return GRANTED
        if (grant := judge_run_ceiling(hold, hold.run_ceiling)) is not GRANTED:
            self._world.seen["hold refused by the run's ceiling"] += 1
            return grant
        if self.spent.total() + hold.amount > self.ceiling:
            self._world.seen["hold refused by the shared budget"] += 1
            return Grant("refused", "The shared budget is spent.")
        rooms = {s.id: to_nanos(s.ceiling_usd) - self._shared[s.id] for s in hold.shares}
        if any(hold.amount > room for room in rooms.values()):
            self._world.seen["hold refused by a share"] += 1
            return Grant("refused", "The parent's budget is spent.")
        is_crowded = any(self._held_in(s) + hold.amount > room for s, room in rooms.items())
        if is_crowded or self.committed() + hold.amount > self.ceiling:
            self._world.seen["hold waits"] += 1
            return Grant("wait")
        self.holds[hold.id] = self.granted[hold.id] = hold
        self._world.loop.outside(_SWEEP_SECONDS, self._sweep, hold)
        return GRANTED

    def _held_in(self, share):
        return sum(h.amount for h in self.holds.values() for s in h.shares if s.id == share)

    def follow(self, events):
        for event in events:
            if charge := charge_in(event.data):
                self._world.loop.outside(0.05, self._charge, event.run, charge)

    def _charge(self, run, charge):
        self.holds.pop(charge.hold, None)
        for share in self.granted[charge.hold].shares:
            self._shared[share.id] += to_nanos(charge.usd)
        self.spent[run] += to_nanos(charge.usd)
        self._world.audit.money(run)

    def _sweep(self, hold):
        if hold.id not in self.holds:
            return
        since = self._world.journal.events(hold.run, hold.after)
        if any((held := held_in(event.data)) and held.id == hold.id for event in since):
            return
        if any(e.writer != hold.writer or type(e.data) in (RunReleased, RunResult) for e in since):
            self._world.seen["hold swept"] += 1
            del self.holds[hold.id]
            self._world.audit.money(hold.run)
        else:
            self._world.loop.outside(_SWEEP_SECONDS, self._sweep, hold)
