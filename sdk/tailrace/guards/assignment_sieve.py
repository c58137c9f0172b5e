"""Finding all of a text's assignments at once, whatever their syntax and whatever parts them.

Arrays find the candidates that the rule's pattern would. The rule alone says what is a secret.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tailrace.guards.columns import Columns, Flags, Found, Places, by_example
from tailrace.guards.credentials import (
    ASSIGNED,
    BARE,
    BARE_FIRST,
    BLANK,
    BRACKET,
    PUNCTUATION,
    QUOTE,
    QUOTED,
    SHORTEST,
    TELLING_BYTES,
    TELLING_IF_BARE,
    TELLING_IF_QUOTED,
    Assigned,
)
from tailrace.guards.redaction import Finding, joined

_BACKSLASH = rb"\\"


def sift(text: bytes) -> Sequence[Finding]:
    columns = Columns(text)
    operators = np.flatnonzero((columns.data == ord(":")) | (columns.data == ord("=")))
    given = columns.run_ends(BLANK, _operator_ends(columns, operators))
    has_value = columns.holds(b"|".join((BARE_FIRST, QUOTE, _BACKSLASH)), given)
    name_ends, given = _name_ends(columns, operators[has_value]), given[has_value]
    found = []
    for assigned in ASSIGNED:
        if (these := _ends_in(columns, name_ends, assigned.names)).any():
            found.append(_secrets(columns, assigned, name_ends[these], given[these]))
    return joined(found)


def _secrets(
    columns: Columns, assigned: Assigned, name_ends: Places, given: Places
) -> Sequence[Finding]:
    starts, ends, reached, quoted = _values(columns, given)
    taken = np.flatnonzero(reached)
    taken = taken[_one_after_another(name_ends[taken], reached[taken])]
    taken = taken[ends[taken] > starts[taken]]
    starts, ends, quoted = starts[taken], ends[taken], quoted[taken]

    def is_secret(at: int) -> bool:
        return assigned.is_secret(columns.text[starts[at] : ends[at]], quoted[at])

    values = columns.lines(starts, ends)
    keys = (ends - starts) << len(TELLING_BYTES) | values.classes(*TELLING_BYTES)
    telling: tuple[bytes, ...] = TELLING_IF_QUOTED if quoted.any() else ()
    telling += () if quoted.all() else TELLING_IF_BARE
    for trait in (quoted, *map(values.matching, telling)):
        keys = keys << 1 | trait
    secret = by_example(keys, is_secret)
    return Found(starts[secret], ends[secret], assigned.kind)


def _name_ends(columns: Columns, operators: Places) -> Places:
    ends = columns.run_starts(BLANK, operators)
    these = np.flatnonzero(columns.holds(rb"%b|\]" % QUOTE, ends - 1))
    quotes = ends[these] - 1 - columns.holds(rb"\]", ends[these] - 1)
    quoted = columns.holds(QUOTE, quotes)
    ends[these[quoted]] = columns.run_starts(_BACKSLASH, quotes[quoted])
    return ends


def _ends_in(columns: Columns, ends: Places, names: tuple[bytes, ...]) -> Flags:
    ends_in = columns.holds(b"(?i)[%b]" % bytes(name[-1] for name in names), ends - 1)
    bounds = _bounds(names)
    width = bounds.itemsize
    backwards = columns.preceding(ends[ends_in], width)[::-1].lower()
    ranks = bounds.searchsorted(np.frombuffer(backwards, f"S{width}"), "right")
    ends_in[np.flatnonzero(ends_in)] = ranks[::-1] & 1
    return ends_in


@cache
def _bounds(names: tuple[bytes, ...]) -> NDArray[np.bytes_]:
    """Read backwards, what ends in a name sorts between that name and its successor."""
    lowest = [name[::-1] for name in names]
    return np.sort([*lowest, *(name[:-1] + bytes([name[-1] + 1]) for name in lowest)])


def _operator_ends(columns: Columns, operators: Places) -> Places:
    second = np.where(columns.holds(b":", operators), ord("="), ord(">"))
    ends: Places = operators + 1 + (columns.data.take(operators + 1) == second)
    return ends


def _values(columns: Columns, given: Places) -> tuple[Places, Places, Places, Flags]:
    """Where each starts and ends, where its match ends or 0 if none, and whether it is quoted."""
    starts, ends, reached = given.copy(), given.copy(), np.zeros_like(given)
    bare = columns.holds(BARE_FIRST, given)
    past = columns.run_ends(BARE, given[bare])
    is_long = past - given[bare] >= SHORTEST
    past += columns.holds(BRACKET, past)
    reached[bare], ends[bare] = past * is_long, columns.run_starts(b"[%b]" % PUNCTUATION, past)

    quoted = np.flatnonzero(~bare)
    opening = columns.run_ends(_BACKSLASH, given[quoted])
    escapes = opening - given[quoted]
    for quote, inside in QUOTED.items():
        opens = columns.holds(quote, opening) & ((escapes == 0) | (quote == b'"'))
        if len(these := quoted[opens]):
            starts[these] = first = opening[opens] + 1
            closing = columns.run_ends(inside, first)
            is_whole = columns.holds(quote, closing) & (closing - first >= SHORTEST)
            reached[these] = (closing + 1) * is_whole
            unescaped = columns.run_starts(_BACKSLASH, closing)
            ends[these] = np.maximum(closing - escapes[opens], unescaped)
    return starts, ends, reached, ~bare


def _one_after_another(name_ends: Places, reached: Places) -> list[int] | slice:
    """The matches of a search from the left, to which a name within a value is no name."""
    if (name_ends[1:] > reached[:-1]).all():
        return slice(None)
    following, chosen, at = name_ends.searchsorted(reached, "right").tolist(), [], 0
    while at < len(following):
        chosen.append(at)
        at = following[at]
    return chosen
