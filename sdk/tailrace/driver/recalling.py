"""What a run is told from memory as it starts: the one place where that is put together."""

from collections.abc import Callable, Sequence

from msgspec import structs

from tailrace.driver.shift import Shift
from tailrace.errors import NotFound, RunError, TailraceError
from tailrace.memory import wording
from tailrace.memory.of_run import RunMemory, marking, quotes_among, quotes_of, together
from tailrace.models.estimate import text_tokens
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.facts import MemoryRecalled, Quote
from tailrace_schemas.remembering import Recollection, Term, Values
from tailrace_schemas.retrieval import Hit

type _Read = tuple[list[Term], list[Hit], Values, Values, list[Recollection]]

_QUERY_CHARS = 2000
_MEMORIES = 40
_PASSAGES = 8


class _Allowance:
    def __init__(self, tokens: int, opening: str) -> None:
        self.lines = [opening]
        self.left = tokens - text_tokens(opening)

    def take[Item](
        self, heading: str, items: Sequence[Item], line: Callable[[Item], str], share: float
    ) -> list[Item]:
        """Those that fit whole, in order, within a share of what is left."""
        room, taken = self.left * share, list[Item]()
        for item in items:
            text = line(item) if taken else f"\n{heading}\n{line(item)}"
            if (cost := text_tokens(f"\n{text}")) <= room:
                room, self.left = room - cost, self.left - cost
                self.lines.append(text)
                taken.append(item)
        return taken


async def recalled(shift: Shift, memory: RunMemory) -> MemoryRecalled | None:
    """None if nothing was found, or nothing fits."""
    declared, phrases, state = memory.declared, memory.phrases, shift.state
    if not declared.tokens:
        return None
    query = " ".join(wording.words_in(state.accepted.input))
    if len(query) > _QUERY_CHARS:  # What is asked is mostly at one end or the other.
        query = f"{query[: _QUERY_CHARS // 2]} {query[-_QUERY_CHARS // 2 :]}"
    try:
        terms, hits, profile, working, memories = await _read(shift, memory, query)
    except TailraceError as error:
        code = ErrorCode.MISCONFIGURED if isinstance(error, NotFound) else error.code
        raise RunError(f"Memory could not be read. {error.message}", code=code) from None

    allowance = _Allowance(declared.tokens, phrases.recalled.format(today=shift.now().date()))
    fields = list(declared.profile.own(profile.values)) if declared.profile else []
    vouched, quotes = True, list[Quote]()
    for heading, read, names in (
        (phrases.profile, profile, fields),
        (phrases.working, working, list(working.values)),
    ):
        lines = {name: wording.of_value(name, read.values[name]) for name in names}
        shown = allowance.take(heading, names, lines.__getitem__, 0.4)
        vouched = vouched and set(shown).isdisjoint(read.untrusted)
        quotes += quotes_among(read, shown)
    allowance.take(phrases.terms, terms, lambda term: wording.of_term(phrases, term), 0.3)
    hits = allowance.take(
        phrases.passages, hits, lambda hit: wording.of_hit(phrases, hit), 0.6 if memories else 1
    )
    memories = allowance.take(
        phrases.memories,
        memories,
        lambda each: wording.of_memory(phrases, each, declared.tokens),
        1,
    )
    if len(allowance.lines) == 1:
        return None

    message = "\n".join(allowance.lines)
    verdict = await shift.check("tool_result", message)
    if verdict.action in ("block", "ask"):
        return MemoryRecalled(True, message=phrases.memory_withheld.format(reason=verdict.reason))
    message = verdict.text if verdict.action == "redact" else message
    marked = marking(memories, hits, vouched, quotes + quotes_of(memories))
    return structs.replace(marked, message=message)


async def _read(shift: Shift, memory: RunMemory, query: str) -> _Read:
    """Only what is then shown marks the run. An extraction needs only what it might contradict."""
    memory, nothing = memory.for_step("", "", marks=False), Values({})
    if shift.state.accepted.learns_from is not None:
        known = memory.profile(), memory.recall(query, _MEMORIES, kind="fact")
        profile, facts = await together(*known)
        return [], [], profile, nothing, facts
    shared = memory.look_up(query), memory.search(query, _PASSAGES)
    if memory.scope is None:
        terms, hits = await together(*shared)
        return terms, hits, nothing, nothing, []
    own = memory.profile(), memory.working(), memory.recall(query, _MEMORIES)
    return tuple(await together(*shared, *own))
