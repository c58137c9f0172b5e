"""The outside world, which keeps its own records: a model provider and the tools' receiver."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

from tailrace.errors import ToolFailed, ToolRetry
from tailrace.ports import CallFailed, Capabilities, Completion
from tailrace_schemas.conversation import Reply, ToolCall, Usage
from tailrace_schemas.errors import ErrorCode

CENT = 10**7
MODEL_BOUND = 4 * CENT
TOOL_COST = 2 * CENT
MISFIT = "not a number"

_USAGE = Usage(10, 5)


class Bill:
    def __init__(self, world):
        self._world = world
        self.by_run = Counter()

    def add(self, run, amount):
        self.by_run[run] += amount
        self._world.audit.money(run)


class Provider:
    """A model that follows its task's script. Asked for a turn again, it makes the same calls."""

    name = provider = "simulated"
    capabilities = Capabilities()
    timeout = 6.0

    def __init__(self, world):
        self._world = world

    def prepare(self, request):
        self._world.audit.conversation(request.messages)
        script = self._world.scripts[request.messages[0].text]
        turn = sum(type(message) is Reply for message in request.messages)
        return _ModelCall(self._world, request.instructions.split()[0], script[turn : turn + 1])


@dataclass(slots=True)
class _ModelCall:
    world: object
    run: str
    """The agent's instructions begin with the id of the run, so that the bill can name it."""
    turns: list
    bound, body = MODEL_BOUND, b""

    async def send(self, on_text):
        dice, trip = self.world.dice, self.world.network.trip
        if dice.fault("model rejects"):
            raise CallFailed("Rejected.", code=ErrorCode.MODEL_REJECTED, maybe_billed=False)
        if dice.fault("model busy"):
            raise _unavailable(maybe_billed=False, retry_after=dice.choice((0, 4)))
        cost = dice.randint(1, 4) * CENT
        thinking = 60 if dice.fault("model hangs") else dice.choice((0, 0, 0.3))
        await trip(self.world.bill.add, self.run, cost, back=thinking)
        if dice.fault("model fails after billing"):
            raise _unavailable(maybe_billed=True)
        if dice.fault("model omits usage"):
            return Completion(self._reply(), None, 0)
        return Completion(self._reply(), _USAGE, cost)

    def _reply(self):
        dice = self.world.dice
        calls = self.turns[0] if self.turns else ()
        if dice.fault("reply truncated"):
            return Reply("truncated", calls=calls)
        if calls:
            return Reply("tool_calls", calls=calls)
        return Reply("end", MISFIT if dice.fault("answer misfits") else "1")


def _unavailable(**how):
    return CallFailed("Unavailable.", code=ErrorCode.MODEL_UNAVAILABLE, **how)


def call_of(place, tool, item):
    return ToolCall(place, tool, f'{{"item": "{item}"}}')


class Receiver:
    """Honours deadlines. Only for an idempotent tool does it drop a repeat; others it reports."""

    def __init__(self, world):
        self._world = world
        self._clock_lag = timedelta(seconds=world.dice.choice((0, 0.9)))
        self.done = {}
        """The idempotency key under which each (tool, item) took effect."""
        self.requested = set()
        """Each (run, idempotency key) that it accepted."""
        self.could_not_tell = set()

    def has(self, key):
        return key in self.done.values()

    async def serve(self, tool, ctx, item):
        dice, trip = self._world.dice, self._world.network.trip
        request = self._act, tool, ctx, item
        if dice.fault("tool fails"):
            raise ToolFailed("Refused.")
        if dice.fault("tool asks for a retry"):
            raise ToolRetry(after=dice.choice((0, 3)))
        if dice.fault("tool raises before acting"):
            raise ConnectionError
        last_moment = (ctx.deadline + self._clock_lag - self._world.loop.now()).total_seconds()
        if dice.fault("tool request lands late"):
            trip(*request, there=last_moment * dice.choice((dice.random(), 0.999)))
            raise ConnectionError
        if dice.fault("tool request lands too late"):
            trip(*request, there=last_moment + dice.a_while())
            raise ConnectionError
        # The process can stop here, after the driver's last look at the deadline.
        await asyncio.sleep(0)
        working = 60 if dice.fault("tool hangs after acting") else dice.choice((0, 0, 0.5))
        if not await trip(*request, back=working):
            raise ToolRetry("The deadline had passed.")
        if dice.fault("tool raises after acting"):
            raise ConnectionError
        if tool.cost:
            ctx.report_cost(dice.choice(("0.01", "0.02")))
        return "done"

    def _act(self, tool, ctx, item):
        world = self._world
        if world.loop.now() - self._clock_lag >= ctx.deadline:
            world.seen["request refused after its deadline"] += 1
            return False
        if tool.cost:
            world.bill.add(ctx.run_id, CENT)
        if tool.effect == "read":
            return True
        self.requested.add((ctx.run_id, ctx.idempotency_key))
        if tool.effect == "idempotent" and self.has(ctx.idempotency_key):
            world.seen["repeat dropped by its key"] += 1
        else:
            world.audit.first_time(tool.name, item)
            self.done[tool.name, item] = ctx.idempotency_key
        return True

    async def look_up(self, key):
        try:
            if self._world.dice.fault("reconcile raises"):
                raise ConnectionError
            return "found" if await self._world.network.trip(self.has, key) else None
        except BaseException:
            self.could_not_tell.add(key)
            raise
