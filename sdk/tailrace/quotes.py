"""Finding a person's words wherever they are repeated, without keeping the words.

A mark is a digest of a few consecutive words. Case, spacing, punctuation and JSON's escapes make no
difference to it, so a quotation is found however it was wrapped. A paraphrase is not.
"""

import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec

from tailrace_schemas.erasure import ERASED

_PASSAGE = 8
"""Four words, or eight ideographs, are more than a coincidence."""
_REMARK_LETTERS = 8
"""So is all that someone said, unless it is as short as "yes"."""
_IDENTIFIER_LETTERS = 5
_NAME_LETTERS = 3

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_IDEOGRAPH = re.compile(f"[{_IDEOGRAPHS}]")
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
_WORD = re.compile(rf"\\[nrtbf]|([{_IDEOGRAPHS}]|(?:[^\W{_IDEOGRAPHS}]|\\u[0-9a-fA-F]{{4}})+)")
_IDENTIFYING = re.compile(r"\d|\w@\w")
_MASK = 2**63 - 1  # A bigint.


class _Word(NamedTuple):
    start: int
    end: int
    digest: int
    weight: int
    letters: int


@lru_cache(maxsize=4096)
def _weighed(word: str) -> tuple[int, int, int]:
    digest = int.from_bytes(blake2b(word.casefold().encode(), digest_size=8).digest())
    return (digest, 1, 2) if _IDEOGRAPH.match(word) else (digest, 2, len(word))


def _words(text: str) -> list[_Word]:
    words = []
    for found in _WORD.finditer(text):
        if word := found[1]:
            parts = [word]
            if "\\" in word:
                parts = _WORD.findall(_ESCAPE.sub(lambda code: chr(int(code[1], 16)), word))
            words += [_Word(*found.span(), *_weighed(part)) for part in parts if part]
    return words


def _spans(words: list[_Word]) -> Iterator[tuple[int, int, int, bool]]:
    """Each run of words up to a passage: its mark, its first and last, and whether it is one."""
    for first in range(len(words)):
        mark = weight = 0
        for last in range(first, min(first + _PASSAGE, len(words))):
            mark = (mark * 0x100000001B3 + words[last].digest) & _MASK
            weight += words[last].weight
            yield mark, first, last, weight >= _PASSAGE
            if weight >= _PASSAGE:
                break


def _marks_of(text: str, letters: int) -> Iterator[int]:
    words = _words(text)
    if sum(word.letters for word in words) >= letters:
        for mark, first, last, is_passage in _spans(words):
            if is_passage or (first, last) == (0, len(words) - 1):
                yield mark


def marks_of(said: str, *, however_short: bool = False) -> set[int]:
    """What would show that another text quotes this one."""
    marks: set[int] = set()
    for piece in said.split(ERASED):
        is_whole = however_short and piece == said
        marks.update(_marks_of(piece, 0 if is_whole else _REMARK_LETTERS))
        for chunk in filter(_IDENTIFYING.search, piece.split()):
            marks.update(_marks_of(chunk, _IDENTIFIER_LETTERS))
    return marks


def marks_in(texts: Iterable[str], marks: Container[int]) -> set[int]:
    """Those that these texts have."""
    return {mark for text in texts for mark, *_ in _spans(_words(text)) if mark in marks}


def strings_in(value: Any) -> Iterator[str]:
    """Of a JSON value: whatever `Quotes.value` looks at."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from strings_in(each)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)


class Quotes:
    """Puts `(erased)` for a person's name, and for whatever has one of the marks of their words."""

    def __init__(
        self,
        marks: Container[int],
        name: str = "",
        spared: Container[int] = (),
        *,
        name_is_a_word: bool = False,
    ) -> None:
        self.found: set[int] = set()
        self.found_name = False
        self._marks = marks
        self._spared = spared
        self._name: re.Pattern[str] | None = None
        if name:
            # One that is short, or a word, is known for a name only where a credential follows it.
            is_distinct = len(name) >= _NAME_LETTERS and not name_is_a_word
            after = r"(?![\w@]|[./:-]\w)" if is_distinct else r"(?= \(\S+\))"
            before = r"(?:(?<=\\n)|(?<!\w)(?<!\w[./:@-]))"
            self._name = re.compile(before + re.escape(name) + after, re.IGNORECASE)

    def value(self, value: Any) -> Any:
        """Any JSON value. Text that holds JSON still does afterwards."""
        match value:
            case dict():
                return {self._unquoted(key): self.value(each) for key, each in value.items()}
            case list() | tuple():
                return type(value)(map(self.value, value))
            case str():
                return self.text(value)
            case int() | float() if not isinstance(value, bool):
                return value if self._unquoted(str(value)) == str(value) else ERASED
        return value

    def text(self, text: str) -> str:
        if text.lstrip()[:1] in ("{", "[", '"'):
            with suppress(ValueError, RecursionError):
                clean = self.value(given := msgspec.json.decode(text))
                return text if clean == given else msgspec.json.encode(clean).decode()
        return ERASED.join(map(self._unnamed, self._unquoted(text).split(ERASED)))

    def _unnamed(self, text: str) -> str:
        if self._name is None:
            return text
        clean, times = self._name.subn(ERASED, text)
        self.found_name |= bool(times)
        return clean

    def _unquoted(self, text: str) -> str:
        return ERASED.join(map(self._cut, text.split(ERASED)))

    def _cut(self, text: str) -> str:
        words = _words(text)
        kept: list[str] = []
        start, cut_to = 0, -2
        for mark, first, last, _ in _spans(words):
            if mark in self._marks and mark not in self._spared:
                self.found.add(mark)
                if first > cut_to + 1:
                    kept.append(text[start : words[first].start])
                cut_to = max(cut_to, last)
                start = words[cut_to].end
        return ERASED.join([*kept, text[start:]])
