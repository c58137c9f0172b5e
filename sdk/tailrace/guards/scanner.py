"""Running many rules over a text in linear time.

Everything works on bytes, because RE2's wrapper converts a str, and its offsets, on every call.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import re2  # type: ignore[import-untyped]

from tailrace.guards.redaction import Finding

type Span = tuple[int, int]

WORD_START = rb"(?:\b|\\[nrt])"
"""Plain text often holds escaped text, where a line starts after the letter of `\\n`."""

_OPTIONS = re2.Options()
_OPTIONS.encoding = re2.Options.Encoding.LATIN1  # One byte, one character: the smallest automata.
_OPTIONS.max_mem = 32 << 20
_OPTIONS.log_errors = False


def regex(pattern: bytes) -> Any:
    return re2.compile(pattern, _OPTIONS)


def _as_matched(text: bytes, start: int, end: int) -> Iterable[Span]:
    return ((start, end),)


@dataclass(frozen=True, slots=True)
class Rule:
    kind: str
    pattern: bytes
    """For RE2. Its one group is the candidate, and the rest is context."""
    confirm: Callable[[bytes, int, int], Iterable[Span]] = _as_matched
    """Given the text and a candidate's place, the spans that really are of this kind."""
    needs: bytes | None = None
    """A pattern without which, somewhere in the text, no candidate could be confirmed."""


class Scanner:
    """One pass tells which rules match at all, and only those then look for their places."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._any = re2.Set.SearchSet(_OPTIONS)
        self._rules = {}
        for rule in rules:
            index = self._any.Add(rule.pattern)
            needed = self._any.Add(rule.needs) if rule.needs else index
            self._rules[index] = rule, regex(rule.pattern), needed
        self._any.Compile()

    def find(self, text: bytes) -> list[Finding]:
        """Overlapping findings become one, named by the leftmost and then by the earliest rule."""
        matched = self._any.Match(text)
        if matched is None:
            return []
        findings = []
        for index in sorted(self._rules.keys() & matched):
            rule, pattern, needed = self._rules[index]
            if needed in matched:
                for match in pattern.finditer(text):
                    for start, end in rule.confirm(text, *match.span(1)):
                        findings.append(Finding(start, end, rule.kind))
        findings.sort(key=lambda finding: finding.start)

        merged: list[Finding] = []
        for finding in findings:
            if not merged or finding.start >= merged[-1].end:
                merged.append(finding)
            elif finding.end > merged[-1].end:
                merged[-1] = merged[-1]._replace(end=finding.end)
        return merged
