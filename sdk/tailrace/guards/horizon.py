"""Where, in a text that may go on, a match could still be under way.

RE2 has no partial matching. But let each atom of a pattern match the end of the text instead, and
the pattern matches every beginning of its own matches. Anchored at the end, RE2 reads backwards,
and only as far as one could reach.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import re2  # type: ignore[import-untyped]

from tailrace.guards.redaction import decoded, encoded
from tailrace.guards.scanner import NEAR, Rule, regex

type Horizon = Callable[[bytes, int], int]
"""Given a text and how much of it is settled, the first byte that what follows could affect."""

_COUNT = r"(?:0|[1-9][0-9]*)"
_TOKEN = re.compile(
    rf"(?P<syntax>\((?:\?(?:P?<[^>]+>|[-imsU]*[:)]))?|[)|*+?]|\{{{_COUNT}(?:,{_COUNT}?)?\}})"
    r"|\\Q(?P<quoted>.*?)(?:\\E|\Z)"
    r"|\[\^?+\]?+(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\]"
    r"|\\(?:[pPx]\{[^}]*\}|[pP].|x..|[0-7]{1,3}|.)|.",
    re.DOTALL,
)
_ANYWHERE = re2._Anchor.UNANCHORED


def of_programs(programs: Iterable[Any]) -> Horizon:
    """For patterns whose whole match is the finding. They are compiled again on first use."""

    @cache
    def searches() -> list[Callable[[bytes, int], int]]:
        return [_search(re2.compile(_beginnings(it.pattern), _roomy(it))) for it in programs]

    return lambda text, settled: min((at(text, settled) for at in searches()), default=len(text))


def of_rules(rules: Iterable[Rule]) -> Horizon:
    """For a scanner. Context is not held unless it is too long to be looked back on."""

    @cache
    def searches() -> list[list[Callable[[bytes, int], int]]]:
        return [[_search(regex(pattern)) for pattern in _stages(rule)] for rule in rules]

    def horizon(text: bytes, settled: int) -> int:
        first = len(text)
        for anywhere, past_context, candidate in searches():
            if (begun := anywhere(text, 0)) < first:
                first = min(first, begun + NEAR, candidate(text, past_context(text, begun)))
        return max(first, settled)

    return horizon


def _stages(rule: Rule) -> tuple[bytes, bytes, bytes]:
    """Patterns for a match that has begun, for one past its context, and for its candidate."""
    tokens = _TOKEN.finditer(rule.pattern.decode("ascii"))
    group = next(token.start() for token in tokens if token[0] == "(")
    context, rest = rule.pattern[:group], rule.pattern[group:] + b"(?s:.{0,%d})" % rule.ahead
    candidate = _beginnings(rest)
    return _beginnings(context + rest), context + candidate, candidate


def _beginnings(pattern: bytes) -> bytes:
    return encoded(rf"(?:{''.join(_relaxed(decoded(pattern)))})\z")


def _relaxed(pattern: str) -> Iterator[str]:
    for token in _TOKEN.finditer(pattern):
        if syntax := token["syntax"]:
            yield "(?:" if syntax == "(" or syntax.endswith(">") else syntax
        elif (quoted := token["quoted"]) is not None:
            yield from (rf"(?:\x{{{ord(character):x}}}|\z)" for character in quoted)
        else:
            yield rf"(?:{token[0]}|\z)"


def _roomy(program: Any) -> Any:
    options = re2.Options()
    options.encoding = program.options.encoding
    options.max_mem = 32 << 20
    options.log_errors = False
    return options


def _search(program: Any) -> Callable[[bytes, int], int]:
    match = program._regexp.Match

    def leftmost(text: bytes, start: int) -> int:
        found: int = match(_ANYWHERE, text, start, len(text))[0][0]
        return len(text) if found < 0 else found

    return leftmost
