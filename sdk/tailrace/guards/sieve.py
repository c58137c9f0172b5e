"""The Luhn check on every 16-digit number of a text at once.

In a table of such numbers nine in ten fail it, and refusing them one by one in Python would set
the pace. Here the text is one big integer with a digit in each byte, so a shift and an addition
sum neighbouring digits everywhere. No sum passes 144, so none carries into the next byte.
"""

from collections.abc import Callable

_DIGITS = b"0123456789"
_DENSE = 100
"""Bytes of text for each number. In sparser text, a sieve costs more than it saves."""


def _table(mapping: dict[int, int], others: int = 0) -> bytes:
    return bytes(mapping.get(byte, others) for byte in range(256))


_PLAIN = _table(dict(zip(_DIGITS, range(10), strict=True)))
_DOUBLED = _table(dict(zip(_DIGITS, (0, 2, 4, 6, 8, 1, 3, 5, 7, 9), strict=True)))
_IF_FAILING = _table({total: 0x0F for total in range(256) if total % 10})


def _integer(text: bytes) -> int:
    return int.from_bytes(text, "little")


def luhn_sieve(separators: bytes = b"") -> Callable[[bytes], bytes]:
    """A function that gives each failing number a first digit of 0, which no issuer has.

    With `separators`, the numbers are those in four groups of four.
    """
    # Classes whose low four bits are clear: a digit, a separator, and anything else.
    classes = _table(dict.fromkeys(_DIGITS, 0x10) | dict.fromkeys(separators, 0x20))
    shape = (b"\x20" if separators else b"").join([b"\x10" * 4] * 4) + b"\0"
    first_digit = b"\x0f".ljust(len(shape), b"\0")
    group = 8 * (5 if separators else 4)

    def sieve(text: bytes) -> bytes:
        shapes = text.translate(classes)
        if shapes.count(b"\0" + shape) * _DENSE < len(text):
            return text
        sums = _integer(text.translate(_DOUBLED)) + (_integer(text.translate(_PLAIN)) >> 8)
        for shift in (16, group, 2 * group):
            sums += sums >> shift
        failing = _integer(sums.to_bytes(len(text), "little").translate(_IF_FAILING))
        whole = _integer(text)
        cleared = whole & failing & _integer(shapes.replace(shape, first_digit))
        return (whole ^ cleared).to_bytes(len(text), "little")

    return sieve
