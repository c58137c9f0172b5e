"""What the runs in one event loop share."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tailrace.agent import Agent
from tailrace.config import Settings
from tailrace.driver.isolation import Floor
from tailrace.engine import decide as engine
from tailrace.engine.state import RunState
from tailrace.ports import Authority, BudgetPolicy, Guardrail, KeyValueStore, Model, Tracer
from tailrace.tools import Tool
from tailrace_schemas.events import Event
from tailrace_schemas.facts import RunReleased, TextDelta
from tailrace_schemas.rooms import Listening, Said
from tailrace_schemas.standing import RunNamed, Standing

if TYPE_CHECKING:
    from tailrace.memory.memory_ports import Memories
    from tailrace.proxy.server import Door


@dataclass(slots=True)
class Gates:
    """Limits on what runs at once."""

    solitary: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held by the one run, of all those suspected of killing runners, whose code may run."""
    floor: Floor = field(default_factory=Floor)
    dearest: dict[tuple[str, Tool[..., Any]], int] = field(default_factory=dict)
    """By tenant, the most that a tool has reported, where that was above its `cost`."""
    instant: set[Tool[..., Any]] = field(default_factory=set)
    """Tools whose latest call returned without waiting for anything."""
    providers: dict[str, asyncio.Semaphore] = field(default_factory=dict)
    _limits: dict[Tool[..., Any], asyncio.Semaphore] = field(default_factory=dict)

    def limit_of(self, tool: Tool[..., Any]) -> asyncio.Semaphore | None:
        if tool.concurrency is not None and tool not in self._limits:
            self._limits[tool] = asyncio.Semaphore(tool.concurrency)
        return self._limits.get(tool)


@dataclass(slots=True)
class Host:
    guardrail: Guardrail
    budget: BudgetPolicy
    keys: KeyValueStore
    gates: Gates = field(default_factory=Gates)
    tracer: Tracer | None = None
    can_park: bool = False
    """Something will wake a released run. Otherwise a run waits where it is, or fails."""
    can_ask: bool = False
    """Someone will answer an approval. Otherwise a call that needs one is denied."""
    interruption: Callable[[RunState], RunReleased | None] = lambda _: None
    """Asked before each step: a reason to give the run up instead."""
    authority: Authority | None = None
    on_text: Callable[[Event[TextDelta]], None] = lambda _: None
    memory: "Memories | None" = None
    hear: Callable[[Listening], Awaitable[list[Said]]] | None = None
    """Asks a run's room what was said. May raise Unavailable."""
    proxy: "Door | None" = None
    """How clients reach the model proxy. Without it, the process listens for them itself."""
    standing: Callable[[RunNamed], Awaitable[Standing]] | None = None
    """Asks how another run stands. May raise Unavailable."""
    decide: Callable[[RunState, datetime], engine.Command] = engine.decide
    """A replay wraps it, to keep the run in step with its record."""


@dataclass
class Hosted:
    """An agent, ready to run."""

    agent: Agent[Any, Any]
    alias: str
    """The model that new runs get."""
    model: Callable[[str], Model]
    """By alias, since a run keeps the one that it began with. Raises ConfigError."""
    deps: Any = None
    input_is_valid: bool = False
    """The caller has validated the input, and a validator that transforms must not run twice."""
    fallbacks: tuple[str, ...] = ()
    fragments: dict[str, str] = field(default_factory=dict)
    """The version in use of each fragment of the instructions."""
    settings: Settings | None = None

    @cached_property
    def version(self) -> str:
        return self.agent.spec_under(self.fragments).version

    @cached_property
    def step_seconds(self) -> float:
        tools = [self.agent.tools.get(spec.name) for spec in self.agent.tools.specs()]
        tools += [tool.undoer for tool in tools if tool]
        # A call may take its timeout once to be authorized and once to run.
        models = (self.model(alias).timeout for alias in (self.alias, *self.fallbacks))
        return max([*models, *(2 * tool.timeout for tool in tools if tool)])
