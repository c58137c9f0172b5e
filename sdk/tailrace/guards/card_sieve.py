"""Judging all of a text's plainly written card numbers at once.

In a table of such numbers, Python would take microseconds over each. Arrays settle those whose
surroundings raise no question, and leave the others to the rules, which alone define a card.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, reduce
from operator import add, and_

import numpy as np

from tailrace.guards.cards import has_other_label, is_common, is_rare, leads_to_a_card, may_have_cue
from tailrace.guards.columns import MARGIN, Columns, Flags, Found, Places, edges_of
from tailrace.guards.labels import AFTER_LABEL
from tailrace.guards.redaction import Finding, joined
from tailrace.guards.scanner import NEAR

_UNBROKEN = ("0" * 16, "0" * 15, "0" * 14)
_GROUPED = ("0000 0000 0000 0000", "0000 000000 00000", "0000 000000 0000")

_SHAPES = 4096
_ZERO = np.uint8(ord("0"))
_ALL_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def sift(text: bytes, grouped: bool) -> tuple[bytes, Sequence[Finding]]:
    """A copy of the text in which no settled number can match, and the cards that are certain."""
    columns = Columns(text)
    rest, found = columns.data.copy(), []
    for layout, starts in _numbers(columns, _GROUPED if grouped else _UNBROKEN):
        length = layout.count("0")
        passes, prefixes = _checked(columns, starts, layout)
        is_open = passes  # Whether the rules need to see it.
        common = passes & _prefixes(is_common, length).take(prefixes)
        if grouped:
            rare = passes & ~common & _prefixes(is_rare, length).take(prefixes)
            is_open = common.copy()
            is_open[rare] = _may_be_cued(columns, starts[rare], len(layout))
        rest[starts[~is_open]] = _ZERO  # No issuer's numbers begin with it.
        cards = starts[common]
        cards = cards[_stands_alone(columns, cards, cards + len(layout))]
        if grouped:
            cards = cards[~_may_follow_iban(columns, cards)]
        rest[cards] = _ZERO
        if not grouped and len(cards) and has_other_label(text):
            cards = cards[_is_led_to(columns, cards)]
        found.append(Found(cards, cards + len(layout), "card"))
    return rest[MARGIN:-MARGIN].tobytes(), joined(found)


def _numbers(columns: Columns, layouts: Sequence[str]) -> Iterator[tuple[str, Places]]:
    """For each layout that occurs, where numbers begin that are no part of a longer one."""
    data = columns.data
    in_number = is_digit = data - _ZERO < 10
    if " " in layouts[0]:
        is_gap = (data == ord(" ")) | (data == ord("-"))
        in_number = is_digit.copy()
        in_number[1:-1] |= is_digit[:-2] & is_gap[1:-1] & is_digit[2:]
    edges = edges_of(in_number)
    widths = edges[1::2] - edges[::2]
    for layout in layouts:
        starts = edges[::2][widths == len(layout)]
        if " " in layout:
            fits = (is_digit[at:].take(starts) == (it == "0") for at, it in enumerate(layout))
            starts = starts[reduce(and_, fits)]
        if len(starts):
            yield layout, starts


def _checked(columns: Columns, starts: Places, layout: str) -> tuple[Flags, Places]:
    """Whether each number passes the Luhn check, and its first four digits."""
    digits = [columns.data[at:].take(starts) - _ZERO for at, it in enumerate(layout) if it == "0"]
    doubled = (digit + digit + (digit > 4) for digit in digits[-2::-2])  # Modulo ten.
    passes = reduce(add, (*digits[::-2], *doubled)) % 10 == 0
    return passes, reduce(add, (digits[at] * np.uint16(10 ** (3 - at)) for at in range(4)))


@cache
def _prefixes(is_issued: Callable[[bytes], object], length: int) -> Flags:
    """Four digits tell a number's issuer."""
    numbers = ((b"%04d" % prefix).ljust(length, b"0") for prefix in range(10_000))
    return np.array([bool(is_issued(number)) for number in numbers])


def _stands_alone(columns: Columns, starts: Places, ends: Places) -> Flags:
    holds = columns.holds
    goes_on = holds(rb"[\w-]", ends) | holds(rb"\.", ends) & holds(rb"\d", ends + 1)
    return ~(holds(rb"[\w.+-]", starts - 1) | goes_on)


def _may_follow_iban(columns: Columns, starts: Places) -> Flags:
    return columns.holds(b" ", starts - 1) & columns.holds(rb"[A-Z\d]", starts - 2)


def _may_be_cued(columns: Columns, starts: Places, width: int) -> Flags:
    return columns.judged(starts + width + NEAR, width + 2 * NEAR, may_have_cue)


def _is_led_to(columns: Columns, starts: Places) -> Flags:
    """The rows of a table differ mostly in their digits, so few need judging."""
    labelled = columns.holds(rb"[A-Za-z.]", columns.run_starts(b"[%b]" % AFTER_LABEL, starts) - 1)
    is_led_to, judge = ~labelled, lru_cache(_SHAPES)(leads_to_a_card)
    if labelled.any():
        shapes = Columns(columns.text[MARGIN:-MARGIN].translate(_ALL_ZEROS))
        is_led_to[labelled] = shapes.judged(starts[labelled], NEAR, judge)
    return is_led_to
