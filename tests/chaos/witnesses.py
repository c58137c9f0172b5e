"""The outside world, which keeps its own records. Nothing here imports Tailrace."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from aiohttp import web

from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import Bill, Call, HttpError


class Gates:
    """Places where the first to come is held until the test lets it go. Later ones pass."""

    def __init__(self):
        self._armed = set()
        self.holding = {}

    def arm(self, *names):
        self._armed.update(names)

    async def passage(self, name):
        if name in self._armed:
            self._armed.remove(name)
            self.holding[name] = asyncio.Event()
            await self.holding[name].wait()

    def all_reached(self):
        assert not self._armed, f"Nothing came to {self._armed}"
        return True

    def open(self, *names):
        for name in names or list(self.holding):
            self.holding.pop(name).set()

    def remove_all(self):
        self._armed.clear()
        self.open()


class Model(FakeOpenAI):
    """Follows the plan that is the task's input, and bills each tenant apart.

    A plan has `task`, `tenant` and `calls`, a tool's name and arguments for each turn. It may have
    `seconds` that each turn takes, `words` of final answer, and an HTTP `error` to give instead.
    If it is `doomed`, its last request is rejected.
    The gate `(task, turn)` is before each answer.
    """

    def __init__(self, gates):
        super().__init__(self._follow)
        self._gates = gates
        self.asked = Counter()
        self.bills = defaultdict(Bill)

    async def _follow(self, conversation):
        self.requests.clear()  # Ten thousand runs' requests are not worth their memory.
        plan, turn = json.loads(conversation.prompt), conversation.turn
        self.asked[plan["task"], turn] += 1
        await self._gates.passage((plan["task"], turn))
        await asyncio.sleep(plan.get("seconds", 0))
        if "error" in plan:
            return HttpError(plan["error"])
        if turn < len(plan["calls"]):
            return Call(*plan["calls"][turn])
        if plan.get("doomed"):
            return HttpError(400)
        return "done" + " yes" * plan.get("words", 0)

    def write(self, answer, request, input_tokens, output_tokens, truncated):
        prompt = next(each for each in request["messages"] if each["role"] == "user")
        bill = self.bills[json.loads(prompt["content"])["tenant"]]
        bill.calls += 1
        bill.input_tokens += input_tokens
        bill.output_tokens += output_tokens
        return super().write(answer, request, input_tokens, output_tokens, truncated)

    def repeated(self):
        return {call for call, times in self.asked.items() if times > 1}


@dataclass
class Arrival:
    operation: str
    effect: str
    key: str
    fate: str
    """`applied`, `late` or `deduplicated`."""


class Receiver:
    """The tools' endpoint. It refuses what is past its deadline, and can be asked about a key.

    Only for an `idempotent` tool does it drop a key that it has seen. Any other repeat is applied
    again, and so shows in `duplicates`. The gate `("during", operation)` is before it decides.
    """

    def __init__(self, gates):
        self._gates = gates
        self.log = []
        self.receipts = {}

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post("/{action}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        self.address = f"127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _handle(self, request):
        actions = {"effect": self._effect, "lookup": self._lookup, "gate": self._gates.passage}
        action = actions[request.match_info["action"]]
        try:
            arguments = await request.json()
        except ConnectionError:  # Its runner was killed half way through sending.
            return web.Response(status=400)
        return web.json_response(await action(**arguments))

    async def _effect(self, operation, effect, key, deadline):
        await self._gates.passage(("during", operation))
        if time.time() >= deadline:
            fate = "late"
        elif effect == "idempotent" and key in self.receipts:
            fate = "deduplicated"
        else:
            fate, self.receipts[key] = "applied", f"receipt for {operation}"
        self.log.append(Arrival(operation, effect, key, fate))
        return None if fate == "late" else self.receipts[key]

    async def _lookup(self, key):
        return self.receipts.get(key)

    def fates(self, operation):
        return [arrival.fate for arrival in self.log if arrival.operation == operation]

    def writes(self):
        return [each for each in self.changes() if each.effect != "undo"]

    def changes(self):
        """Writes and undos, in the order in which they took effect."""
        return [each for each in self.log if each.fate == "applied" and each.effect != "read"]

    def duplicates(self):
        """By operation, not by key, so that a repeat under a new key counts too."""
        times = Counter(write.operation for write in self.changes())
        return {operation for operation in times if times[operation] > 1}
