"""Running many rules over a text in linear time.

Everything works on bytes, because RE2's wrapper converts a str, and its offsets, on every call.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import re2  # type: ignore[import-untyped]

from tailrace.guards.redaction import Finding, joined, merged

type Span = tuple[int, int]
type Sieve = Callable[[bytes], tuple[bytes, Sequence[Finding]]]
"""Settles candidates in bulk: gives a text where only the rest match, and merged findings."""

WORD_START = rb"(?:\b|\\[nrt])"
"""Plain text often holds escaped text, where a line starts after the letter of `\\n`."""

NEAR = 64
"""How many bytes around a candidate count as its surroundings."""

SIEVED_BYTES = 8 << 10
"""In less text, a sieve can cost more than it saves."""

_CROWD, _CROWDED_BYTES = 32, 512
"""So can it for fewer candidates than this, or with more bytes than this to each."""

_ANYWHERE = re2._Anchor.UNANCHORED
_OPTIONS = re2.Options()
_OPTIONS.encoding = re2.Options.Encoding.LATIN1  # One byte, one character: the smallest automata.
_OPTIONS.max_mem = 32 << 20
_OPTIONS.log_errors = False


def regex(pattern: bytes) -> Any:
    return re2.compile(pattern, _OPTIONS)


def matches(*patterns: bytes) -> Callable[[bytes], list[int]]:
    """Which of the patterns occur in a text. Saying only that is several times faster."""
    any_of = re2.Set.SearchSet(_OPTIONS)
    for pattern in patterns:
        any_of.Add(pattern)
    any_of.Compile()
    return any_of._set.Match  # type: ignore[no-any-return]


def places(pattern: bytes, text: bytes) -> Iterator[Span]:
    """Of the matches of a pattern that cannot match nothing. RE2 caches what it compiles."""
    match, end, size = regex(pattern)._regexp.Match, 0, len(text)
    while (place := match(_ANYWHERE, text, end, size)[0])[1] >= 0:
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
    sieve: Sieve | None = None
    """For a text that is crowded with candidates. Rules may share one."""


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

    def find(self, text: bytes) -> Sequence[Finding]:
        """Findings in order. Those that overlap become one."""
        matched = self._matching(text)
        if not matched:
            return []
        found: list[Sequence[Finding]] = []
        sieved: dict[Sieve, bytes] = {}
        for index in sorted(matched):
            if index >= len(self._rules):
                break
            rule, match, needed = self._rules[index]
            if needed not in matched:
                continue
            sieve = rule.sieve if len(text) >= SIEVED_BYTES else None
            if sieve is None:
                findings = _search(rule, match, text)
            elif sieve in sieved:
                findings = _search(rule, match, sieved[sieve])
            else:
                try:
                    findings = _search(rule, match, text, unless_crowded=True)
                except _Crowded:
                    sieved[sieve], settled = sieve(text)
                    found.append(settled)
                    findings = _search(rule, match, sieved[sieve])
            found.append(findings)
        return joined(found)


class _Crowded(Exception):
    """The candidates lie so close together that a sieve is faster."""


def _search(rule: Rule, match: Any, text: bytes, unless_crowded: bool = False) -> list[Finding]:
    findings: list[Finding] = []
    kind, confirm, size, reached = rule.kind, rule.confirm, len(text), 0
    while True:
        begun = reached
        for _ in range(_CROWD):
            (_, reached), (first, last) = match(_ANYWHERE, text, reached, size)
            if reached < 0:
                return merged(findings)
            if confirm is None:
                findings.append((first, last, kind))
            else:
                for start, end in confirm(text, first, last):
                    findings.append((start, end, kind))
        if unless_crowded and reached - begun < _CROWD * _CROWDED_BYTES:
            raise _Crowded
