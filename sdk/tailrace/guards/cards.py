"""Payment card numbers: an issuer's prefix, one of its lengths, and the Luhn check digit.

One number in ten passes the Luhn check by chance, so what surrounds the number counts too.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from struct import Struct

from stdnum import luhn

from tailrace.guards.labels import other_label
from tailrace.guards.redaction import Finding
from tailrace.guards.scanner import NEAR, Rule, Span, before, matches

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
_ISSUER = rb"(?:4\d|5[0-8]|6\d|3[04-9]|2[2-7])\d\d"
_TAIL = rb"(?:[ -]\d{1,3})?"
# As narrow as can be: RE2 passes over a number far faster than Python can refuse it.
_GROUPED = (
    rb"3\d{3}[ -]\d{6}[ -]\d{4,5}|\d{4}(?:[ -]\d{4}){4,}%(tail)b|%(issuer)b(?:[ -]\d{4}){3}%(tail)b"
    rb"|3\d{3}(?:[ -]\d{4}){2}[ -]\d{2,3}"
) % {b"issuer": _ISSUER, b"tail": _TAIL}
# What word processors and web pages put between groups: spaces of other widths, and other dashes.
_TYPESET = rb"\xc2\xa0|\xe2\x80[\x80-\x8a\x90-\x93\xaf]"
_TYPESET_GROUPS = _GROUPED.replace(b"[ -]", rb"(?:[ -]|%b)" % _TYPESET)
_DOTTED = rb"%b(?:\.\d{4}){3}|3\d{3}\.\d{6}\.\d{4,5}" % _ISSUER
_THREE_GROUPS = (
    rb"(?:^|[^\w. +-]|(?:^|\D)[. ]|\\[nrt])(\d{4}(?:[ -]\d{4}){2}%b)(?:$|[^\w -]|[ -](?:\D|$))"
    % _TAIL
)
_CUES = rb"(?:credit|debit|master)?cards?|cc|ccn|pan|visa|amex|maestro|jcb|diners|unionpay"
_CUE_WORD = rb"(?:(?i:(?:\b|_|\\[nrt])(?:%b))|[a-z]Card)" % _CUES
# Not before "]", or each marker would vouch for the next number.
_CUE = _CUE_WORD + rb"(?:[^[:alnum:]\]]|$|(?i:num|no\b))"
# Not the tail of a word, a decimal, a phone number or a longer id. Left to RE2, as text can be
# full of these.
_ALONE = rb"(?:^|[^\w.+-]|\D\.|\\[nrt])"
_NO_DECIMAL = rb"(?:^|[^\w.]|\D[._]|\\[nrt])"

_GROUP = len("4111 ")
_FOUR_GROUPS = 4 * _GROUP - 1
_SHORT_RUN = 6 * _GROUP
"""Room for a card beside a year or a code. A longer run is a table, or some other number."""

_in_fours = Struct("4s" * 5).unpack
is_common = matches(rb"^(?:%b)$" % _COMMON)
is_rare = matches(rb"^(?:%b)$" % _RARE)
_has_cue = matches(_CUE)
may_have_cue = matches(rb"(?i:%b)" % _CUES)
_goes_on = matches(rb"^(?:\.\d|-[[:xdigit:]]{4})")
_ends_in_other_label = matches(other_label(rb"phone"))
has_other_label = matches(other_label(rb"phone", then=rb"\d{14}"))
_ends_in_card_label = matches(
    _CUE_WORD + rb"[ _-]?(?i:id|ref\w*)\W*$",
    _CUE_WORD + rb"(?: [A-Za-z']+){1,6}[ :=#]*$",  # In the same clause: "card for my order:".
)
_plainly_spaced = partial(re.compile(_TYPESET).sub, b" ")
_ends_in_card_key = matches(
    _CUE_WORD + rb"""(?i:[ _-]?(?:num|number|no|pan)s?|"\s*:\s*\{\s*"number)?"$"""
)
_ends_in_iban = matches(rb"\b[A-Z]{2}\d\d (?:[A-Z0-9]{4} )*$")


class _Checksums(dict[bytes, int]):
    def __missing__(self, four_digits: bytes) -> int:
        self[four_digits] = checksum = luhn.checksum(four_digits.decode())
        return checksum


_SUMS = _Checksums()


def _passes_luhn(digits: bytes) -> bool:
    """Checksums of even-length pieces add up, and looking them up is several times faster."""
    if len(digits) > 19:
        return False
    a, b, c, d, e = _in_fours(digits.zfill(20))
    return (_SUMS[a] + _SUMS[b] + _SUMS[c] + _SUMS[d] + _SUMS[e]) % 10 == 0


def names_a_card(json: bytes) -> bool:
    """Whether the key that ends this JSON says that its value is a card's number."""
    return bool(_ends_in_card_key(json))


def _is_cued(text: bytes, start: int, end: int) -> bool:
    return bool(_has_cue(text[max(0, start - NEAR) : end + NEAR]))


def _unbroken(text: bytes, start: int, end: int) -> Sequence[Span]:
    is_whole = _passes_luhn(text[start:end]) and not _goes_on(text[end : end + 5])
    return ((start, end),) if is_whole and leads_to_a_card(before(text, start)) else ()


def leads_to_a_card(preceding: bytes) -> bool:
    return not _ends_in_other_label(preceding) or bool(_ends_in_card_label(preceding))


def _unbroken_if_cued(text: bytes, start: int, end: int) -> Sequence[Span]:
    spans = _unbroken(text, start, end)
    return spans if spans and _is_cued(text, start, end) else ()


def _grouped(text: bytes, start: int, end: int) -> Sequence[Span]:
    spans = _cards_in_run(text, start, end)
    if spans and (_ends_in_iban(before(text, start)) or _goes_on(text[end : end + 5])):
        return ()
    return spans


def _typeset(text: bytes, start: int, end: int) -> Sequence[Span]:
    """Judged as it would be with plain spaces."""
    lead, run = _plainly_spaced(before(text, start)), _plainly_spaced(text[start:end])
    spans = _grouped(lead + run + text[end : end + NEAR], len(lead), len(lead + run))
    if not spans:
        return ()
    places = [at for at in range(start, end + 1) if at == end or text[at] & 0xC0 != 0x80]
    return [(places[first - len(lead)], places[last - len(lead)]) for first, last in spans]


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
    digits = text[start:end].translate(None, b" -.")
    if not _passes_luhn(digits):
        return False
    # Nineteen digits in groups of four are no id or barcode, so they need no cue.
    return bool(
        is_common(digits) or (is_rare(digits) and (len(digits) == 19 or _is_cued(text, start, end)))
    )


def _sieve(text: bytes, grouped: bool = False) -> tuple[bytes, Sequence[Finding]]:
    from tailrace.guards.card_sieve import sift  # Most processes never need NumPy.

    return sift(text, grouped)


RULES = (
    Rule("card", rb"%b(%b)\b" % (_ALONE, _COMMON), _unbroken, ahead=5, sieve=_sieve),
    Rule(
        "card",
        rb"%b(%b)\b" % (_ALONE, _GROUPED),
        _grouped,
        ahead=NEAR,
        sieve=partial(_sieve, grouped=True),
    ),
    Rule("card", rb"%b(%b)\b" % (_ALONE, _DOTTED), _grouped, ahead=NEAR),
    Rule(
        "card",
        rb"%b(%b)\b" % (_ALONE, _TYPESET_GROUPS),
        _typeset,
        ahead=NEAR,
        needs=rb"\d{4}(?:%b)\d{4}" % _TYPESET,
    ),
    Rule("card", _THREE_GROUPS, _grouped, ahead=NEAR, needs=_CUE),
    Rule(
        "card",
        rb"%b(%b|%b)\b" % (_NO_DECIMAL, _COMMON, _RARE),
        _unbroken_if_cued,
        ahead=NEAR,
        needs=_CUE,
        sieve=_sieve,
    ),
)
