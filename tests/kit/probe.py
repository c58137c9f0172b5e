"""Running an agent on a script, and seeing what its model and its journal were told."""

import asyncio
import subprocess
import sys
from itertools import count
from textwrap import dedent

import msgspec

from tailrace import Agent, Phrases
from tailrace.config import Settings
from tailrace.models.scripted import ScriptedModel
from tailrace.ports import Capabilities
from tailrace_schemas.conversation import Reply, ToolResult
from tailrace_schemas.facts import ToolFinished


class Probe(ScriptedModel):
    """A model that plays these turns and then says "done"; and the run's tracer."""

    def __init__(self, *turns):
        super().__init__(self._next_turn)
        self.turns = turns
        self.request = None
        self.events = []

    def _next_turn(self, request):
        self.request = request
        position = sum(isinstance(message, Reply) for message in request.messages)
        return self.turns[position] if position < len(self.turns) else "done"

    def record(self, event):
        self.events.append(event)

    async def run(self, agent, input="go", **options):
        return await agent.run(input, model=self, tracer=self, **options)

    async def use(self, *tools, **options):
        return await self.run(Agent("probed", tools=tools), **options)

    def facts(self, kind):
        return [event.data for event in self.events if isinstance(event.data, kind)]

    @property
    def outcomes(self):
        return [fact.outcome for fact in self.facts(ToolFinished)]

    @property
    def told(self):
        return [each.content for each in self.request.messages if isinstance(each, ToolResult)]

    @property
    def prompt(self):
        return self.request.messages[0].text

    @property
    def seen_by_model(self):
        return self.request.instructions + msgspec.json.encode(self.request.messages).decode()

    @property
    def journaled(self):
        return msgspec.json.encode(self.events).decode()


async def for_ever():
    await asyncio.Event().wait()


def printed_by(program):
    """Run a program in a process of its own, which must end cleanly."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", dedent(program)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.splitlines()


_SCRIPTS = count()


def alias(script, **table):
    """A `[models.ALIAS]` table for a script. Each script is a provider of its own."""
    name = f"script_{next(_SCRIPTS)}"
    globals()[name] = script
    return {"api": "scripted", "model": f"{__name__}:{name}", "max_output_tokens": 1024} | table


def settings_with(*rules, **policy):
    return Settings(guards={"policy": {"rules": rules, **policy}})


def windowed(script, tokens, output=200):
    capabilities = Capabilities(context_window=tokens, vision=True, documents=True)
    return ScriptedModel(script, capabilities=capabilities, max_output_tokens=output)


def is_summary(request):
    return request.instructions == Phrases().summarise


def is_paired(messages):
    """Every call is followed by its result, and every result has its call."""
    owed = []
    for message in messages:
        if isinstance(message, ToolResult):
            if owed[:1] != [message.call_id]:
                return False
            owed.pop(0)
        elif owed:
            return False
        elif isinstance(message, Reply):
            owed = [call.id for call in message.calls]
    return not owed
