"""How much of a sentence a regular expression could let through, read from its syntax.

Pydantic may run it with Rust's engine, so what the two engines read differently is refused.
"""

import math
import re
import string
import warnings
from collections.abc import Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_NO_LETTERS = frozenset(string.digits + string.punctuation)
_CATEGORIES = {"CATEGORY_DIGIT": "0", "CATEGORY_WORD": "a"}
_LINES_OR_LAYOUT = re.MULTILINE | re.VERBOSE


class _Open(Exception):
    """It can match white space, or it cannot be told that it does not."""


def most_letters(pattern: str) -> float | None:
    """The most letters in a text that matches, perhaps infinity. None if a space could match."""
    try:
        with warnings.catch_warnings(action="ignore"):  # About sets within sets.
            parsed = _parser.parse(pattern)
        if parsed.state.flags & _LINES_OR_LAYOUT:
            return None
        is_whole = _is_anchored(parsed, 0, "AT_BEGINNING") and _is_anchored(parsed, -1, "AT_END")
        return _letters(parsed) if is_whole else None
    except (re.error, OverflowError, _Open):
        return None


def _is_anchored(items: Any, side: int, anchor: str) -> bool:
    if not items:
        return False
    kind, value = items[side]
    match kind.name:
        case "AT":
            return value.name in (anchor, f"{anchor}_STRING")
        case "BRANCH":
            return all(_is_anchored(option, side, anchor) for option in value[1])
        case "SUBPATTERN":
            return _is_anchored(value[3], side, anchor)
    return False


def _letters(items: Any) -> float:
    return sum(_letters_in(kind, value) for kind, value in items)


def _letters_in(kind: Any, value: Any) -> float:
    match kind.name:
        case "AT" | "ASSERT" | "ASSERT_NOT":
            return 0
        case "LITERAL" | "IN":
            characters = set(_members(value)) if kind.name == "IN" else {chr(value)}
            if any(map(str.isspace, characters)):
                raise _Open
            return 0 if characters <= _NO_LETTERS else 1
        case "BRANCH":
            return max(map(_letters, value[1]))
        case "SUBPATTERN" if not value[1] & _LINES_OR_LAYOUT:
            return _letters(value[3])
        case "MAX_REPEAT" | "MIN_REPEAT":
            _, most, repeated = value
            each = _letters(repeated)
            return each and each * (math.inf if most == _parser.MAXREPEAT else int(most))
    raise _Open


def _members(items: Any) -> Iterator[str]:
    for kind, value in items:
        match kind.name:
            case "LITERAL" if chr(value) != "[":  # To Rust it opens a set, such as `[:print:]`.
                yield chr(value)
            case "RANGE" if ord("[") not in value:
                yield from map(chr, range(value[0], value[1] + 1))
            case "CATEGORY" if value.name in _CATEGORIES:
                yield _CATEGORIES[value.name]
            case _:
                raise _Open
