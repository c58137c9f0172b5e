"""The outside world, which keeps its own records: a model provider and the tools' receiver."""

import asyncio
import json
import zlib
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from itertools import count

from tailrace.engine.fitting import length
from tailrace.errors import ToolFailed, ToolRetry
from tailrace.ports import CallFailed, Capabilities, Completion
from tailrace_schemas.conversation import Reply, ToolCall, Usage, UserMessage
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.phrases import DEFAULT_PHRASES

CENT = 10**7
MODEL_BOUND = 4 * CENT
TOOL_COST = 2 * CENT
MISFIT = "not a number"

_COMPLAINT = DEFAULT_PHRASES.repair.partition("{")[0]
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
    timeout = 6.0

    def __init__(self, world, window):
        self._world = world
        self._bodies = count()
        self.capabilities = Capabilities(context_window=window, max_output_tokens=100)
        self.senders = {}
        """The run that journaled each request, by its checksum, so that the bill can name it."""

    def prepare(self, request):
        messages, scripts = request.messages, self._world.scripts
        self._world.audit.conversation(messages)
        tokens, body = sum(map(length, messages)) // 4, str(next(self._bodies)).encode()
        task = next(
            (m.text for m in messages if type(m) is UserMessage and m.text in scripts), None
        )
        if task is None:  # It is asked for a summary.
            return _ModelCall(self._world, body, tokens, [])
        # The latest turn always outlives a summary.
        made = [m.calls[0].id for m in messages if type(m) is Reply and m.calls]
        turn = [calls[0].id for calls in scripts[task]].index(made[-1]) + 1 if made else 0
        last = messages[-1]  # After an answer that did not fit, the latest turn is the complaint.
        has_answered = type(last) is UserMessage and last.text.startswith(_COMPLAINT)
        turns = [] if has_answered else scripts[task][turn : turn + 1]
        is_doomed = not turns and task in self._world.doomed
        return _ModelCall(self._world, body, tokens, turns, is_doomed)


@dataclass(slots=True)
class _ModelCall:
    world: object
    body: bytes
    input_tokens: int
    turns: list
    is_doomed: bool = False
    bound = likely_cost = MODEL_BOUND

    async def send(self, on_text):
        dice, trip = self.world.dice, self.world.network.trip
        if self.is_doomed or dice.fault("model rejects"):
            raise CallFailed("Rejected.", code=ErrorCode.MODEL_REJECTED, maybe_billed=False)
        if dice.fault("model out of quota"):
            raise CallFailed("No credit.", code=ErrorCode.MODEL_QUOTA, maybe_billed=False)
        if dice.fault("model outage"):
            raise _unavailable(maybe_billed=False, outage=True, retry_after=dice.choice((0, 4, 30)))
        if dice.fault("model busy"):
            raise _unavailable(maybe_billed=False, retry_after=dice.choice((0, 4)))
        cost = dice.randint(1, 4) * CENT
        thinking = 60 if dice.fault("model hangs") else dice.choice((0, 0, 0.3))
        run = self.world.provider.senders[zlib.crc32(self.body)]
        await trip(self.world.bill.add, run, cost, back=thinking)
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


def delegation_of(place, tool, tasks):
    return ToolCall(place, tool, json.dumps({"inputs": tasks}))


@dataclass(slots=True)
class Effect:
    tool: object
    item: str
    at: int
    undone_at: int | None = None
    is_undo_refused: bool = False

    @property
    def script(self):
        return self.item.rsplit(".", 2)[0]


class Receiver:
    """Honours deadlines. Only for an idempotent tool does it drop a repeat; others it reports."""

    def __init__(self, world):
        self._world = world
        self._clock_lag = timedelta(seconds=world.dice.choice((0, 0.9)))
        self.done = {}
        """The idempotency key of each (tool, item) that took effect and has not been undone."""
        self.effects = {}
        """By their keys."""
        self._undos = set()
        self._moments = count()
        self.requested = set()
        """Each (run, idempotency key) that it accepted."""
        self.could_not_tell = set()

    def has(self, key):
        return key in self.effects or key in self._undos

    async def serve(self, tool, ctx, item):
        """A call of the tool, or of its undo."""
        dice, trip = self._world.dice, self._world.network.trip
        request = self._act, tool, ctx, item
        if dice.fault("tool fails"):
            if ctx.undone_key in self.effects:
                self.effects[ctx.undone_key].is_undo_refused = True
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
        if tool.cost and not ctx.undone_key:
            ctx.report_cost(dice.choice(("0.01", "0.02")))
        return "done" * (200 if self._world.provider.capabilities.context_window else 1)

    def _act(self, tool, ctx, item):
        world = self._world
        if world.loop.now() - self._clock_lag >= ctx.deadline:
            world.seen["request refused after its deadline"] += 1
            return False
        if ctx.undone_key:
            self._undo(tool, ctx, item)
            return True
        if tool.cost:
            world.bill.add(ctx.run_id, CENT)
        if tool.effect == "read":
            return True
        world.audit.permitted(tool, ctx, item)
        self.requested.add((ctx.run_id, ctx.idempotency_key))
        if tool.effect == "idempotent" and self.has(ctx.idempotency_key):
            world.seen["repeat dropped by its key"] += 1
        else:
            world.audit.first_time(tool.name, item)
            self.done[tool.name, item] = ctx.idempotency_key
            self.effects[ctx.idempotency_key] = Effect(tool, item, next(self._moments))
        return True

    def _undo(self, tool, ctx, item):
        if tool.undoer.effect == "idempotent" and self.has(ctx.idempotency_key):
            self._world.seen["repeated undo dropped by its key"] += 1
            return
        self._undos.add(ctx.idempotency_key)
        stands = self.done.get((tool.name, item)) == ctx.undone_key
        self._world.audit.require(stands, "only what stands is undone", tool.name, item)
        if stands:
            del self.done[tool.name, item]
            effect = self.effects[ctx.undone_key]
            effect.undone_at = next(self._moments)
            self._world.audit.in_reverse(effect)

    async def look_up(self, key):
        try:
            if self._world.dice.fault("reconcile raises"):
                raise ConnectionError
            return "found" if await self._world.network.trip(self.has, key) else None
        except BaseException:
            self.could_not_tell.add(key)
            raise
