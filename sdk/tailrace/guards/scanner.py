"""Running many rules over a text in linear time.

Everything works on bytes, because RE2's wrapper converts a str, and its offsets, on every call.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import re2  # type: ignore[import-untyped]

from tailrace.guards.redaction import Finding, merged

type Span = tuple[int, int]

WORD_START = rb"(?:\b|\\[nrt])"
"""Plain text often holds escaped text, where a line starts after the letter of `\\n`."""

NEAR = 64
"""How many bytes around a candidate count as its surroundings."""

SIEVED_BYTES = 8 << 10
"""In less text, a sieve can cost more than it saves."""

_ANYWHERE = re2._Anchor.UNANCHORED
_OPTIONS = re2.Options()
_OPTIONS.encoding = re2.Options.Encoding.LATIN1  # One byte, one character: the smallest automata.
_OPTIONS.max_mem = 32 << 20
_OPTIONS.log_errors = False


def regex(pattern: bytes) -> Any:
    return re2.compile(pattern, _OPTIONS)


def matches(*patterns: bytes) -> Callable[[bytes], list[int] | None]:
    """Which of the patterns occur in a text. Saying only that is several times faster."""
    any_of = re2.Set.SearchSet(_OPTIONS)
    for pattern in patterns:
        any_of.Add(pattern)
    any_of.Compile()
    return any_of.Match  # type: ignore[no-any-return]


def places(pattern: bytes, text: bytes) -> Iterator[Span]:
    """Of the matches of a pattern that cannot match nothing. RE2 caches what it compiles."""
    match, end = regex(pattern)._regexp.Match, 0
    while (place := match(_ANYWHERE, text, end, len(text))[0])[1] >= 0:
        yield place
        end = place[1]


def before(text: bytes, start: int) -> bytes:
    return text[start - NEAR : start] if start > NEAR else text[:start]


@dataclass(frozen=True, slots=True)
class Rule:
    kind: str
    pattern: bytes
    """For RE2. Its one group is the candidate, never empty, and the rest is context."""
    confirm: Callable[[bytes, int, int], Iterable[Span]] | None = None
    """Given the text and a candidate's place, the spans that really are of this kind."""
    ahead: int = 0
    """How many bytes past the candidate `confirm` reads, if more than one."""
    needs: bytes | None = None
    """A pattern without which, somewhere in the text, no candidate could be confirmed."""
    sieve: Callable[[bytes], tuple[bytes, list[Finding]]] | None = None
    """Settles candidates in bulk: gives a copy in which they do not match, and their findings."""


class Scanner:
    """One pass tells which rules match at all, and only those then look for their places."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        patterns = [rule.pattern for rule in rules]
        self._rules = []
        for index, rule in enumerate(rules):
            if rule.needs:
                patterns.append(rule.needs)
            needed = len(patterns) - 1 if rule.needs else index
            # The binding itself: `finditer` costs as much again as the match that it wraps.
            self._rules.append((rule, regex(rule.pattern)._regexp.Match, needed))
        self._matching = matches(*patterns)

    def find(self, text: bytes) -> list[Finding]:
        """Findings in order. Those that overlap become one."""
        matched = self._matching(text)
        if matched is None:
            return []
        findings: list[Finding] = []
        for index in sorted(matched):
            if index >= len(self._rules):
                break
            rule, match, needed = self._rules[index]
            if needed not in matched:
                continue
            kind, confirm, size, reached = rule.kind, rule.confirm, len(text), 0
            searched = text
            if rule.sieve and size >= SIEVED_BYTES:
                searched, settled = rule.sieve(text)
                findings += settled
            while True:
                (_, reached), (first, last) = match(_ANYWHERE, searched, reached, size)
                if reached < 0:
                    break
                if confirm is None:
                    findings.append((first, last, kind))
                else:
                    for start, end in confirm(text, first, last):
                        findings.append((start, end, kind))
        return merged(findings)
