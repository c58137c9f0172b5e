"""The person who is asked, and who keeps a record of what they allowed."""

from contextlib import suppress

from tailrace.engine import approvals
from tailrace.errors import Conflict
from tailrace_schemas.approvals import Decision


class Approver:
    def __init__(self, world):
        self._world = world
        self.allowed = set()
        """Each (task, tool, item) that was approved in time."""

    def hear_of(self, asked):
        """They may say nothing, or say several things, at any time."""
        world, dice = self._world, self._world.dice
        edit = Decision("approve", {"item": asked.arguments["item"] + "!"})
        choices = *[Decision("approve")] * 4, edit, Decision("deny")
        for _ in range(dice.choice((0, 1, 1, 1, 1, 2, 2))):
            world.loop.outside(dice.a_while(), self._decide, asked, dice.choice(choices))

    def _decide(self, asked, decision):
        world = self._world

        def act(recorder):
            pending, now = recorder.state.asking, world.loop.now()
            if pending is None or pending.id != asked.id:
                return
            if decision.decision == "approve" and now < asked.expires_at:
                item = (decision.arguments or asked.arguments)["item"]
                self.allowed.add((recorder.state.accepted.task_id, asked.tool, item))
            with suppress(Conflict):
                recorder.record(approvals.decided(pending, decision, "me", now))

        world.gateway.change(asked.run_id, act)
