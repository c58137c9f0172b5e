"""A mistake is refused where it is made, with its cause."""

import functools
from collections.abc import Callable
from contextlib import asynccontextmanager
from threading import Lock, Thread

import pytest
from pydantic import BaseModel

from tailrace import Agent, Budget, ConfigError, RequestError, ToolContext, tool
from tailrace.models.scripted import ScriptedModel
from tests.kit.probe import Probe


def find(order: str): ...
def unhinted(order): ...
def starred(*orders: str): ...
def late_context(order: str, ctx: ToolContext[None]): ...
def opaque(thread: Thread): ...
def callback(then: Callable[[], None]): ...
def method(self, order: str): ...
async def slow_key(order): ...


async def generator():
    yield


class Unfinished(BaseModel):
    part: "Missing"  # noqa: F821


def twice(hook):
    add = getattr(tool(find), hook)
    add(find)
    add(find)


DEFINITIONS = [
    (lambda: tool(unhinted), "'order' of unhinted needs a type hint"),
    (lambda: tool(starred), "cannot be passed by name"),
    (lambda: tool(late_context), "must come first"),
    (lambda: tool(opaque), "opaque has no JSON Schema.*Thread"),
    (lambda: tool(callback), "callback has no JSON Schema"),
    (lambda: tool(method), r"tool\(instance.method\)"),
    (lambda: tool(generator), "cannot yield"),
    (lambda: tool(lambda: 1), "name="),
    (lambda: tool("read"), 'like effect="read"'),
    (lambda: tool(tool(find)), "wraps another tool"),
    (lambda: Agent("a", tools=[functools.partial(tool(find), order="A")]), "wraps another tool"),
    (lambda: Agent("a", tools=[functools.cache(tool(find))]), "wraps another tool"),
    (lambda: tool(find, efect="read"), "no option efect"),
    (lambda: tool(find, effect="delete"), "read, idempotent, write, irreversible"),
    (lambda: tool(find, timeout="10"), "timeout is a number"),
    (lambda: tool(find, timeout=None), "timeout is a number"),
    (lambda: tool(find, retries=-1), "retries"),
    (lambda: tool(find, concurrency=0), "concurrency"),
    (lambda: tool(find, trusted="no"), "True or False"),
    (lambda: tool(find, cost="$1"), "Tool 'find': cost"),
    (lambda: tool(find, key="order"), "key is a function"),
    (lambda: tool(find, key=lambda ref: ref), "takes 'ref'.*arguments .order."),
    (lambda: tool(find, key=slow_key), "plain function"),
    (lambda: tool(find, key=unhinted, effect="read"), "a read needs no key"),
    (lambda: tool(find).authorize(lambda user: True), "takes 'user'"),
    (lambda: tool(find, effect="read").reconcile(find), "is a read"),
    (lambda: twice("authorize"), "already has an authorize rule"),
    (lambda: twice("reconcile"), "already has a reconcile"),
    (lambda: Agent("my agent"), "a name is"),
    (lambda: Agent("a", model=None), "model is an alias"),
    (lambda: Agent("a", model=ScriptedModel), "model is an alias"),
    (lambda: Agent("a", tools=tool(find)), "tools is a list"),
    (lambda: Agent("a", tools=["find"]), "Expected a function, and got str"),
    (lambda: Agent("a", tools=[find, tool(find)]), "Two tools are named 'find'"),
    (lambda: Agent("a", instructions=["Be kind.", 1]), "instructions are text"),
    (lambda: Agent("a", instructions=lambda user: ""), "takes only `ctx`"),
    (lambda: Agent("a", input=type(Lock())), "The input of a has no JSON Schema"),
    (lambda: Agent("a", output={"type": "object"}), "must be a type"),
    (lambda: Agent("a", input=Unfinished).run_sync({}), "input of a has no JSON Schema"),
    (lambda: Agent("a", lifespan=generator), "@asynccontextmanager"),
    (lambda: Agent("a", lifespan=asynccontextmanager(generator)()), "not the result of calling"),
    (lambda: Agent("a", budget="0.50"), r"Budget\(usd="),
    (lambda: Agent("a", max_steps=None), "max_steps"),
    (lambda: Agent("a", timeout=0), "timeout"),
    (lambda: Agent("a", version=2), "version is text"),
    (lambda: Agent("a").run_sync("go"), r"Add a \[models.smart\] table"),
    (lambda: Agent("a").run_sync("go", model=["Hello."]), "model is an alias"),
    (lambda: Budget(-1), "not an amount of dollars"),
    (lambda: Budget(float("nan")), "not an amount of dollars"),
]


@pytest.mark.parametrize(("define", "cause"), DEFINITIONS, ids=[cause for _, cause in DEFINITIONS])
def test_a_wrong_definition(define, cause):
    with pytest.raises(ConfigError, match=cause):
        define()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("tenant", "Acme Inc."),
        ("tenant", None),
        ("user", 7),
        ("user", "a\nb"),
        ("budget", "0.50"),
        ("timeout", 0),
        ("timeout", float("nan")),
        ("context", object()),
    ],
)
async def test_a_wrong_option_of_a_run(option, value):
    with pytest.raises(RequestError, match=option):
        await Probe().use(**{option: value})


async def test_an_unknown_option_of_a_run():
    with pytest.raises(TypeError, match="no option tennant"):
        await Probe().use(tennant="acme")
