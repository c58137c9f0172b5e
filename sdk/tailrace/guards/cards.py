"""Payment card numbers: an issuer's prefix, one of its lengths, and the Luhn check digit.

One number in ten passes the Luhn check by chance, so what surrounds the number counts too.
"""

from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from struct import Struct

from stdnum import luhn

from tailrace.guards.scanner import Rule, Span, regex

_COMMON = (
    rb"4\d{15}"  # Visa
    rb"|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}"  # Mastercard
    rb"|3[47]\d{13}"  # American Express
    rb"|(?:6011|64[4-9]\d|6[25]\d\d)\d{12}"  # Discover, UnionPay
    rb"|35(?:2[89]|[3-8]\d)\d{12}"  # JCB
    rb"|3(?:0[0-5]|[689]\d)\d{11}"  # Diners Club
    rb"|220[0-4]\d{12}"  # Mir
)
# These share their shapes with barcodes, phone numbers and 64-bit ids.
_RARE = (
    rb"4\d{12}|4\d{18}"  # Visa
    rb"|(?:5[06-8]|6\d)\d{10,17}"  # Maestro, RuPay, and the longer Discover and UnionPay
    rb"|35\d{14,17}|(?:2131|1800)\d{11}"  # JCB
    rb"|3[0689]\d{12,17}"  # Diners Club
)
_GROUPED = rb"3\d{3}[ -]\d{6}[ -]\d{4,5}|\d{4}(?:[ -]\d{4}){2,}(?:[ -]\d{1,3})?"
_CUE_WORD = (
    rb"(?:(?i:(?:\b|_|\\[nrt])(?:(?:credit|debit|master)?cards?|cc|ccn|pan|visa|amex|maestro|jcb"
    rb"|diners|unionpay))|[a-z]Card)"
)
# Not before "]", or each marker would vouch for the next number.
_CUE = _CUE_WORD + rb"(?:[^[:alnum:]\]]|$|(?i:num|no\b))"
# Not the tail of a word, a decimal, a phone number or a longer id. Left to RE2, as text can be
# full of these.
_ALONE = rb"(?:^|[^\w.+-]|\D\.|\\[nrt])"
_NO_DECIMAL = rb"(?:^|[^\w.]|\D[._]|\\[nrt])"

_NEAR = 64
_GROUP = len("4111 ")
_FOUR_GROUPS = 4 * _GROUP - 1
_SHORT_RUN = 6 * _GROUP
"""Room for a card beside a year or a code. A longer run is a table, or some other number."""

_in_fours = Struct("4s" * 5).unpack
_is_common = regex(_COMMON).fullmatch
_is_rare = regex(_RARE).fullmatch
_has_cue = regex(_CUE).search
_goes_on = regex(rb"\.\d|-[[:xdigit:]]{4}").match
_ends_in_other_label = regex(
    rb"(?:(?i:(?:\b|_)(?:order|invoice|tracking|shipment|parcel|ticket|booking|transaction|serial"
    rb"|reference|ref|sku|imei|ean|gtin|barcode|timestamp|phone|id)s?)|[a-z]I[dD])"
    rb"""(?i:[ _-]?(?:number|num|no\.?|id|code))?(?: is)?[ \t\x00"':=#/-]*$"""
).search
_ends_in_card_label = regex(_CUE_WORD + rb"[ _-]?(?i:id|ref\w*)\W*$").search
_ends_in_iban = regex(rb"\b[A-Z]{2}\d\d (?:[A-Z0-9]{4} )*$").search


@cache
def _checksum(four_digits: bytes) -> int:
    return luhn.checksum(four_digits.decode())


def _passes_luhn(digits: bytes) -> bool:
    """Checksums of even-length pieces add up, and looking them up is several times faster."""
    return len(digits) <= 19 and sum(map(_checksum, _in_fours(digits.zfill(20)))) % 10 == 0


def _before(text: bytes, start: int) -> bytes:
    return text[max(0, start - _NEAR) : start]


def _is_cued(text: bytes, start: int, end: int) -> bool:
    return _has_cue(text, start - _NEAR, end + _NEAR) is not None


def _unbroken(text: bytes, start: int, end: int) -> Iterator[Span]:
    if _passes_luhn(text[start:end]) and not _goes_on(text, end):
        before = _before(text, start)
        if not _ends_in_other_label(before) or _ends_in_card_label(before):
            yield start, end


def _unbroken_if_cued(text: bytes, start: int, end: int) -> Iterator[Span]:
    return (span for span in _unbroken(text, start, end) if _is_cued(text, start, end))


def _grouped(text: bytes, start: int, end: int) -> Iterator[Span]:
    spans = _cards_in_run(text, start, end)
    if spans and not _ends_in_iban(_before(text, start)) and not _goes_on(text, end):
        yield from spans


def _cards_in_run(text: bytes, start: int, end: int) -> list[Span]:
    if _is_card(text, start, end):
        return [(start, end)]
    if end - start <= _FOUR_GROUPS:
        return []
    fours = range(start, end - _FOUR_GROUPS + 1, _GROUP)
    if end - start < _SHORT_RUN:
        places = [at for at in fours if _is_card(text, at, at + _FOUR_GROUPS)][:1]
    else:
        places = list(takewhile(lambda at: _is_card(text, at, at + _FOUR_GROUPS), fours[::4]))
        only_cards = len(places) * 4 * _GROUP > end - start
        if not (only_cards or _is_cued(text, start, start)):
            return []
    return [(at, at + _FOUR_GROUPS) for at in places]


def _is_card(text: bytes, start: int, end: int) -> bool:
    digits = text[start:end].translate(None, b" -")
    if not _passes_luhn(digits):
        return False
    # Nineteen digits in groups of four are no id or barcode, so they need no cue.
    return bool(
        _is_common(digits)
        or (_is_rare(digits) and (len(digits) == 19 or _is_cued(text, start, end)))
    )


RULES = (
    Rule("card", rb"%b(%b)\b" % (_ALONE, _COMMON), _unbroken),
    Rule("card", rb"%b(%b)\b" % (_ALONE, _GROUPED), _grouped),
    Rule("card", rb"%b(%b|%b)\b" % (_NO_DECIMAL, _COMMON, _RARE), _unbroken_if_cued, needs=_CUE),
)
