"""The tools that an agent's memory gives its model. None takes a scope: that is the run's."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from typing import Annotated, Any

from pydantic import Field

from tailrace.context import ToolContext
from tailrace.errors import RequestError, RunError, TailraceError, ToolFailed, ToolRetry
from tailrace.memory import wording
from tailrace.memory.learnt import Ids, Label, Sentence, Stated
from tailrace.memory.profile import ProfileType

_Query = Annotated[str, Field(max_length=2000)]
_Day = Annotated[date, Field(gt=date(1000, 1, 1), lt=date(9000, 1, 1))]


async def remember(
    ctx: ToolContext[Any],
    text: Sentence,
    subject: Label | None = None,
    predicate: Label | None = None,
    object: Label | None = None,
    many: bool = False,
    since: date | None = None,
    replaces: Ids = [],  # noqa: B006
) -> str:
    relation = {"subject": subject, "predicate": predicate, "object": object}
    stated = Stated(text=text, **relation, many=many, since=since, replaces=replaces)
    with _told():
        done = await ctx.memory.remember(stated.as_fact(ctx.memory.said_at))
    return ctx.memory.phrases.remembered.format(id=done.ids[0])


async def recall(ctx: ToolContext[Any], query: _Query, as_of: _Day | None = None) -> str:
    phrases = ctx.memory.phrases
    then = None if as_of is None else datetime.combine(as_of, time.max, UTC)
    with _told():
        found = await ctx.memory.recall(query, as_of=then)
    return "\n".join(wording.of_memory(phrases, each) for each in found) or phrases.nothing_found


async def search(ctx: ToolContext[Any], query: _Query) -> str:
    phrases = ctx.memory.phrases
    with _told():
        hits = await ctx.memory.search(query)
    lines = [wording.of_hit(phrases, hit) for hit in hits]
    return "\n".join([phrases.passages, *lines]) if hits else phrases.nothing_found


async def forget(ctx: ToolContext[Any], ids: Ids = [], everything: bool = False) -> str:  # noqa: B006
    with _told():
        count = await (ctx.memory.clear() if everything else ctx.memory.forget(*ids))
    return ctx.memory.phrases.forgotten.format(count=count)


def profile_updater(profile: ProfileType[Any]) -> Callable[..., Awaitable[str]]:
    async def update_profile(ctx: ToolContext[Any], fields: Any) -> str:
        with _told():
            await ctx.memory.set_profile(fields.model_dump(mode="json", exclude_none=True))
        return ctx.memory.phrases.profile_updated

    update_profile.__annotations__["fields"] = profile.change
    return update_profile


@contextmanager
def _told() -> Iterator[None]:
    """The model hears of a refusal. It never hears of a fault, and so never answers without."""
    try:
        yield
    except (RequestError, RunError) as refusal:
        raise ToolFailed(refusal.message) from None
    except TailraceError as fault:
        raise ToolRetry(fault.message) from None
