"""What was recalled, as lines for a model. Text is quoted, so that none can pose as a line."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tailrace_schemas.phrases import Phrases
from tailrace_schemas.remembering import Recollection, Term
from tailrace_schemas.retrieval import Hit

_ASCII_WORD = "".join(map(chr, range(33, 127)))
_MAY_GO_ON = "0123456789 -+()./\n"


def of_memory(phrases: Phrases, memory: Recollection, most: int | None = None) -> str:
    phrase = phrases.fact if memory.valid_until is None else phrases.bounded_fact
    return (phrases.happened if memory.kind == "episode" else phrase).format(
        id=memory.id,
        since=memory.valid_from.date(),
        until=memory.valid_until and memory.valid_until.date(),
        text=quoted(stated(memory, most)),
    )


def stated(memory: Recollection, most: int | None = None) -> str:
    text = memory.text if most is None else clipped(memory.text, most)
    if memory.subject is not None:
        text += f" ({memory.subject} | {memory.predicate} | {memory.object})"
    return text


def of_hit(phrases: Phrases, hit: Hit) -> str:
    title = " > ".join(filter(None, (hit.title, hit.section)))
    return phrases.passage.format(citation=hit.citation, title=quoted(title), text=quoted(hit.text))


def of_term(phrases: Phrases, term: Term) -> str:
    return phrases.term.format(
        term=quoted(term.term), synonyms=quoted(term.synonyms), definition=quoted(term.definition)
    )


def of_value(name: str, value: Any) -> str:
    return f"{quoted(name)}: {quoted(value)}"


def quoted(value: object) -> str:
    return msgspec.json.encode(value).decode()


def clipped(text: str, most: int) -> str:
    """Never within a word or a number: a guard would not know half a card for what it is."""
    if len(text) <= most:
        return text
    whole_words = text[:most].rpartition(" ")[0]
    kept = whole_words if len(whole_words) > most // 2 else text[:most].rstrip(_ASCII_WORD)
    return f"{kept.rstrip(_MAY_GO_ON)}…"


def words_in(value: object) -> Iterator[str]:
    """The strings in a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from words_in(each)
