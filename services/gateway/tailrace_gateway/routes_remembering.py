"""HTTP: the memory of a user, an agent or a project, and the tenant's vocabulary."""

import uuid
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tailrace.errors import AccessDenied, RequestError
from tailrace.memory.memory_remote import RemoteMemories
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.routing import Call, Route
from tailrace_schemas import remembering_calls as calls
from tailrace_schemas.remembering import (
    Forgotten,
    Graph,
    Lookup,
    MemoryIds,
    Name,
    NewMemories,
    NewTerms,
    Page,
    ProfileChange,
    Provenance,
    Recall,
    Recollections,
    Remembered,
    Terms,
    Values,
    Walk,
    WorkingValue,
)
from tailrace_schemas.retrieval_calls import Scope

_WriteId = Annotated[
    Name | None, Meta(description="A write with an id that has been seen is not made again.")
]


class Whose(Struct, forbid_unknown_fields=True):
    """One, or a user with an agent or a project. A user's credential means its user."""

    user: Name | None = None
    agent: Name | None = None
    project: Name | None = None


class Listing(Whose):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    after: Name | None = None


class Writing(Whose):
    write_id: _WriteId = None
    source: Name = "api"
    trusted: Annotated[bool, Meta(description="No outsider had a part in writing it.")] = False


class Defining(Struct, forbid_unknown_fields=True):
    write_id: _WriteId = None


async def remember(call: Call) -> Remembered:
    """Add facts and episodes, all or none. Secrets and personal data are redacted first."""
    return await _memory(call).remember(calls.Remember(_write(call), call.body.memories))


async def recall(call: Call) -> Recollections:
    """The facts and episodes that best answer a question."""
    return await _memory(call).recall(calls.Question(_scope(call), call.body))


async def list_memories(call: Call) -> Recollections:
    """A page of all facts and episodes, superseded ones too, in the order of their ids."""
    page = Page(call.query.limit, call.query.after)
    return await _memory(call).browse(calls.Browse(_scope(call), page))


async def walk_graph(call: Call) -> Graph:
    """The relations within some steps of an entity, as of a time."""
    return await _memory(call).walk(calls.Explore(_scope(call), call.body))


async def forget(call: Call) -> Forgotten:
    """Remove those of these facts and episodes that are there."""
    return await _memory(call).forget(calls.Forget(_write(call), call.body.ids))


async def clear_memory(call: Call) -> Forgotten:
    """Remove the scope's facts, episodes, profile and working keys."""
    return await _memory(call).forget(calls.Forget(_write(call), None))


async def get_profile(call: Call) -> Values:
    """The profile's fields."""
    return await _memory(call).profile(_scope(call))


async def change_profile(call: Call) -> Values:
    """Set or remove some fields of the profile."""
    return await _memory(call).set_profile(calls.SetProfile(_write(call), call.body.fields))


async def get_working(call: Call) -> Values:
    """The keys of working memory that have not expired."""
    return await _memory(call).working(_scope(call))


async def set_working(call: Call) -> Values:
    """Set a key of working memory for a time, or remove it."""
    key = _name(call.path("key"))
    return await _memory(call).set_working(calls.SetWorking(_write(call), key, call.body))


async def list_terms(call: Call) -> Terms:
    """A page of the tenant's vocabulary."""
    return await _memory(call).vocabulary(calls.ListTerms(call.tenant, call.query))


async def define_terms(call: Call) -> None:
    """Add terms to the vocabulary, or replace them."""
    await _memory(call).define(calls.Define(_tenants_write(call), call.body.terms))


async def remove_term(call: Call) -> Forgotten:
    """Remove a term, if it is there."""
    term = _name(call.path("term"))
    return await _memory(call).define(calls.Define(_tenants_write(call), [], (term,)))


async def look_up_terms(call: Call) -> Terms:
    """The terms that a text mentions, by name or by a synonym."""
    return await _memory(call).look_up(calls.FindTerms(call.tenant, call.body.text))


def _memory(call: Call) -> RemoteMemories:
    return RemoteMemories(call.gateway.bus)


def _scope(call: Call) -> Scope:
    whose = call.query
    if call.caller.user is not None and (whose.agent or whose.project):
        raise AccessDenied("This credential is one user's, and reaches only that user's memory.")
    named = whose.user or "", whose.agent or "", whose.project or ""
    if not any(named) or (whose.agent and whose.project):
        raise RequestError(
            "Say whose memory: exactly one of user, agent and project, or a user with one of the "
            "other two."
        )
    return Scope(call.tenant, *named)


def _write(call: Call) -> calls.Write:
    given = call.query
    provenance = Provenance(None, given.source, given.trusted)
    return calls.Write(_scope(call), _write_id(call), SYSTEM_CLOCK.now(), provenance=provenance)


def _tenants_write(call: Call) -> calls.Write:
    return calls.Write(Scope(call.tenant), _write_id(call), SYSTEM_CLOCK.now())


def _write_id(call: Call) -> str:
    return f"api {call.query.write_id or uuid.uuid4().hex}"  # So that it is never a run's.


def _name(given: str) -> str:
    try:
        return str(msgspec.convert(given, Name))
    except msgspec.ValidationError:
        raise RequestError("A name is 1 to 256 characters, with no control code.") from None


# The audit log is kept for ever, so it is given no text of anyone's and no user's name.
_reads = partial(Route, query=Whose, scope="memory:read", users=True, audit="no")
_writes = partial(Route, query=Writing, scope="memory:write", users=True, audit="no")
_defines = partial(Route, query=Defining, scope="vocabulary:write")

ROUTES = [
    _reads("GET", "/v1/memory", list_memories, Recollections, query=Listing),
    _writes("POST", "/v1/memory", remember, Remembered, body=NewMemories),
    _writes("DELETE", "/v1/memory", clear_memory, Forgotten, audit="count"),
    _reads("POST", "/v1/memory/recall", recall, Recollections, body=Recall),
    _reads("POST", "/v1/memory/walk", walk_graph, Graph, body=Walk),
    _writes("POST", "/v1/memory/forget", forget, Forgotten, body=MemoryIds, audit="count"),
    _reads("GET", "/v1/memory/profile", get_profile, Values),
    _writes("PATCH", "/v1/memory/profile", change_profile, Values, body=ProfileChange),
    _reads("GET", "/v1/memory/working", get_working, Values),
    _writes(
        "PUT",
        "/v1/memory/working/{key}",
        set_working,
        Values,
        body=WorkingValue,
        takes_slashes=True,
    ),
    Route("GET", "/v1/vocabulary", list_terms, Terms, query=Page, scope="vocabulary:read"),
    _defines("POST", "/v1/vocabulary", define_terms, status=204, body=NewTerms),
    _defines("DELETE", "/v1/vocabulary/terms/{term}", remove_term, Forgotten, takes_slashes=True),
    Route(
        "POST",
        "/v1/vocabulary/lookup",
        look_up_terms,
        Terms,
        body=Lookup,
        scope="vocabulary:read",
        audit="no",
    ),
]
