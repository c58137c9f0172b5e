"""`tailrace memory`."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from cyclopts import App, Parameter
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace.errors import InvalidInput
from tailrace.memory.scoped import ScopedMemory
from tailrace_cli.commands.arguments import parse_json, read_text
from tailrace_cli.commands.shared import Common, Flag
from tailrace_cli.commands.terminal import count, pretty, table
from tailrace_schemas.remembering import Episode, Fact, Forgotten, Kind, Recollection, Recollections

app = App(name="memory", help="What is remembered of a user, an agent or a project.")

Words = Annotated[str, Parameter(allow_leading_hyphen=True)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Whose(Common):
    user: str | None = None
    """The user whose memory it is."""
    agent: str | None = None
    """Or the agent; with --user, that user's part of it."""
    project: str | None = None
    """Or the project, likewise."""

    @asynccontextmanager
    async def memory(self) -> AsyncIterator[ScopedMemory]:
        async with self.connect() as client:
            yield client.memory(user=self.user, agent=self.agent, project=self.project)


ANYONE = Whose()


@app.command(sort_key=1)
async def add(
    text: Words,
    /,
    *,
    relation: tuple[str, str, str] | None = None,
    many: Flag = False,
    episode: Flag = False,
    at: datetime | None = None,
    trusted: Flag = False,
    whose: Whose = ANYONE,
) -> None:
    """Remember a fact or an episode.

    Args:
        text: What to remember; `-` reads it from stdin.
        relation: The fact as SUBJECT PREDICATE OBJECT, which supersedes any with another object.
        many: The subject can have several such objects, so it supersedes none.
        episode: It is something that happened, and not a fact.
        at: When it happened, or began to hold. UTC, unless it has a zone.
        trusted: No outsider had a part in writing it.
    """
    if episode and (relation or many):
        raise InvalidInput("Only a fact can have --relation or --many.")
    text, at = read_text(text), _zoned(at)
    subject, predicate, value = relation or (None, None, None)
    try:
        given = Episode(text, at) if episode else Fact(text, subject, predicate, value, many, at)
    except ValueError as error:
        raise InvalidInput(f"That cannot be remembered: {error}.") from None
    async with whose.memory() as memory:
        done = await memory.remember(given, source="cli", trusted=trusted)
    notes = [f"Remembered as {done.ids[0]}."]
    notes += [f"It supersedes {', '.join(done.superseded)}."] if done.superseded else []
    notes += [f"Redacted: {', '.join(done.redacted)}."] if done.redacted else []
    whose.show(done, lambda _: Text(" ".join(notes)))


@app.command(sort_key=2)
async def recall(
    query: Words,
    /,
    *,
    k: Annotated[int, Parameter(name=["-k", "--k"])] = 10,
    kind: Kind | None = None,
    as_of: datetime | None = None,
    whose: Whose = ANYONE,
) -> None:
    """Find the memories that best answer a question.

    Args:
        query: The question; `-` reads it from stdin.
        k: How many.
        kind: Only facts, or only episodes.
        as_of: Answer as things were then.
    """
    async with whose.memory() as memory:
        found = await memory.recall(read_text(query), k, kind=kind, as_of=_zoned(as_of))
    whose.show(Recollections(found), lambda _: _memories(found))


@app.command(name="list", sort_key=3)
async def list_memories(*, whose: Whose = ANYONE) -> None:
    """List every fact and episode, the oldest first."""
    async with whose.memory() as memory:
        found = sorted([each async for each in memory.all()], key=lambda each: each.valid_from)
    whose.show(Recollections(found), lambda _: _memories(found))


@app.command(sort_key=4)
async def walk(
    entity: str, /, *, depth: int = 2, as_of: datetime | None = None, whose: Whose = ANYONE
) -> None:
    """Show the relations around an entity.

    Args:
        entity: A subject or an object.
        depth: How many steps to go, up to 5.
        as_of: Show them as they were then.
    """
    async with whose.memory() as memory:
        graph = await memory.walk(entity, depth, as_of=_zoned(as_of), limit=1000)
    rows = [(str(r.depth), r.subject, r.predicate, r.object) for r in graph.relations]
    shown = table(("Step", "Subject", "Predicate", "Object"), rows, empty="No relations.")
    whose.show(graph, lambda _: Group(shown, "There are more.") if graph.truncated else shown)


@app.command(sort_key=5)
async def profile(change: str | None = None, /, *, whose: Whose = ANYONE) -> None:
    """Show the profile, or change it.

    Args:
        change: Fields to set, as a JSON object. Null removes one.
    """
    expected = 'The change is a JSON object, such as {"language": "fr"}'
    fields = None if change is None else parse_json(read_text(change), expected)
    if change is not None and not isinstance(fields, dict):
        raise InvalidInput(f"{expected}.")
    async with whose.memory() as memory:
        values = await (memory.set_profile(fields, source="cli") if fields else memory.profile())
    whose.show(values, _values)


@app.command(sort_key=6)
async def working(
    key: str | None = None,
    value: Words | None = None,
    /,
    *,
    ttl: float = 3600,
    whose: Whose = ANYONE,
) -> None:
    """Show working memory, or set a key of it.

    Args:
        key: The key to show or to set.
        value: Its new value, as JSON. Null removes the key.
        ttl: For how many seconds to keep it.
    """
    async with whose.memory() as memory:
        if key is not None and value is not None:
            given = parse_json(read_text(value), "The value is JSON, so text needs its quotes")
            await memory.set_working(key, given, ttl=ttl, source="cli")
        values = await memory.working()
    whose.show({name: values[name] for name in values if key in (None, name)}, _values)


@app.command(sort_key=7)
async def forget(id: str, /, *ids: str, whose: Whose = ANYONE) -> None:
    """Remove facts and episodes.

    Args:
        id: As `list` and `recall` show it.
        ids: More of the same.
    """
    async with whose.memory() as memory:
        whose.show(Forgotten(await memory.forget(id, *ids)), _removed)


@app.command(sort_key=8)
async def clear(*, whose: Whose = ANYONE) -> None:
    """Remove all facts, episodes, profile fields and working keys of one scope."""
    async with whose.memory() as memory:
        whose.show(Forgotten(await memory.clear()), _removed)


def _zoned(moment: datetime | None) -> datetime | None:
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC)


def _removed(forgotten: Forgotten) -> RenderableType:
    return Text(f"Removed {count(forgotten.count, 'item')}.")


def _values(values: Mapping[str, Any]) -> RenderableType:
    rows = [(name, pretty(value)) for name, value in values.items()]
    return table(("Name", "Value"), rows, empty="Nothing is set.")


def _memories(found: Sequence[Recollection]) -> RenderableType:
    rows = [
        (
            m.id,
            m.kind,
            f"{m.valid_from:%F}",
            f"{m.valid_until:%F}" if m.valid_until else "",
            m.provenance.source + ("" if m.provenance.trusted else " (untrusted)"),
            m.text,
        )
        for m in found
    ]
    return table(("Id", "Kind", "From", "Until", "Source", "Text"), rows, empty="No memories.")
