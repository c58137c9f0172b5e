"""Judging all of a large text's plain 16-digit numbers at once.

In a table of such numbers, Python would take microseconds over each. Arrays settle those whose
surroundings raise no question, and leave the others to the rules, which alone define a card.
"""

import string
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from tailrace.guards.labels import AFTER_LABEL
from tailrace.guards.redaction import Finding
from tailrace.guards.scanner import NEAR

type _Bytes = NDArray[np.uint8]
type _Flags = NDArray[np.bool_]
type _Places = NDArray[np.intp]

_MARGIN = 8
"""Line ends around the text, so that looking to either side of a number never leaves it."""
_SHAPES = 4096
_ZERO = np.uint8(ord("0"))
_ALL_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DOUBLED = np.array([0, 2, 4, 6, 8, 1, 3, 5, 7, 9], np.uint8)


def _any_of(characters: str) -> _Flags:
    return np.isin(np.arange(256), list(characters.encode()))


_DIGIT = _any_of(string.digits)
_WORD = _any_of(string.ascii_letters + string.digits + "_")
_JOINS = _WORD | _any_of(".+-")
_OF_IBAN = _any_of(string.ascii_uppercase + string.digits)
_ENDS_LABEL = _any_of(string.ascii_letters + ".")
_AFTER_LABEL = _any_of(AFTER_LABEL.decode())


def sift(
    text: bytes,
    grouped: bool,
    is_card: Callable[[bytes], object],
    leads_to_card: Callable[[bytes], bool],
    has_labels: bool,
) -> tuple[bytes, list[Finding]]:
    """The cards that are certain, and a copy of the text in which no settled number can match.

    `is_card` judges sixteen digits by their first four. With `grouped`, they are in fours.
    `leads_to_card` judges what precedes an unbroken number, whatever digits are in that.
    `has_labels` says that some number in the text is labelled as another thing's.
    """
    data = np.frombuffer(bytearray(text.center(len(text) + 2 * _MARGIN, b"\n")), np.uint8)
    columns = [at + at // 4 * grouped for at in range(16)]
    width = columns[-1] + 1
    starts = _whole_numbers(data, grouped, width)
    digits = [data[column:].take(starts) - _ZERO for column in columns]
    passes = sum(digits[1::2], sum(map(_DOUBLED.take, digits[::2]))) % 10 == 0
    prefixes = sum(digits[at].astype(np.intp) * 10 ** (3 - at) for at in range(4))
    cards = starts[passes & _issued(is_card).take(prefixes)]
    cards = settled = cards[_stands_alone(data, cards, width)]
    if grouped:
        cards = settled = cards[~_may_follow_iban(data, cards)]
    elif (labelled := _may_follow_label(data, cards, has_labels)).any():
        is_one = ~labelled
        is_one[labelled] = _by_what_precedes(text, cards[labelled] - _MARGIN, leads_to_card)
        cards = cards[is_one]
    data[starts[~passes]] = data[settled] = _ZERO  # No issuer's numbers begin with it.
    found = [(start, start + width, "card") for start in (cards - _MARGIN).tolist()]
    return data[_MARGIN:-_MARGIN].tobytes(), found


def _by_what_precedes(text: bytes, starts: _Places, judge: Callable[[bytes], bool]) -> list[bool]:
    """The rows of a table differ mostly in their digits, so few need judging."""
    shape = text.translate(_ALL_ZEROS)
    firsts = np.maximum(starts - NEAR, 0)
    preceding = map(shape.__getitem__, map(slice, firsts.tolist(), starts.tolist()))
    return list(map(lru_cache(_SHAPES)(judge), preceding))


@cache
def _issued(is_card: Callable[[bytes], object]) -> _Flags:
    return np.array([bool(is_card(b"%04d%012d" % (prefix, 0))) for prefix in range(10_000)])


def _whole_numbers(data: _Bytes, grouped: bool, width: int) -> _Places:
    """Where sixteen digits begin that are no part of a longer number."""
    is_digit = data - _ZERO < 10
    in_number = is_digit
    shape = _again(_again(is_digit, 1), 2)
    if grouped:
        is_gap = (data == ord(" ")) | (data == ord("-"))
        in_number = is_digit.copy()
        in_number[1:-1] |= is_digit[:-2] & is_gap[1:-1] & is_digit[2:]
        shape = _again(_again(shape, 5), 10)
        for gap in (4, 9, 14):
            shape &= is_gap[gap:][: len(shape)]
    else:
        shape = _again(_again(shape, 4), 8)
    return np.flatnonzero(shape[1:-1] & ~in_number[: -width - 1] & ~in_number[width + 1 :]) + 1


def _again(flags: _Flags, later: int) -> _Flags:
    return flags[:-later] & flags[later:]


def _stands_alone(data: _Bytes, starts: _Places, width: int) -> _Flags:
    after, then = data[width:].take(starts), data[width + 1 :].take(starts)
    goes_on = _WORD.take(after) | (after == ord("-")) | (after == ord(".")) & _DIGIT.take(then)
    alone: _Flags = ~(_JOINS.take(data.take(starts - 1)) | goes_on)
    return alone


def _may_follow_iban(data: _Bytes, starts: _Places) -> _Flags:
    follows: _Flags = (data.take(starts - 1) == ord(" ")) & _OF_IBAN.take(data.take(starts - 2))
    return follows


def _may_follow_label(data: _Bytes, starts: _Places, has_labels: bool) -> _Flags:
    places = starts - 1
    for _ in range(_MARGIN - 1):
        places -= _AFTER_LABEL.take(data.take(places))
    doubtful = _AFTER_LABEL | _ENDS_LABEL if has_labels else _AFTER_LABEL
    return doubtful.take(data.take(places))
