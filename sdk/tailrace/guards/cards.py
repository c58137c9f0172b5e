"""Payment card numbers: an issuer's prefix, one of its lengths, and the Luhn check digit.

One number in ten passes the Luhn check by chance, so what surrounds the number counts too.
"""

from collections.abc import Iterator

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
_CUE = (
    rb"(?i:(?:\b|_|\\[nrt])(?:(?:credit|debit|master)?cards?|cc|ccn|pan|visa|amex|maestro|jcb"
    rb"|diners|unionpay)(?:\b|_|num|no\b))|[a-z]Card"
)
# Not the tail of a word, a decimal, a phone number or a longer id. Left to RE2, as text can be
# full of these.
_ALONE = rb"(?:^|[^\w.+-]|\D\.|\\[nrt])"
_NO_DECIMAL = rb"(?:^|[^\w.]|\D[._]|\\[nrt])"
_NEAR = 64
_MOST_GROUPS = 6
"""A card, with an expiry date or a code beside it. A longer run is a table, or another number."""

_IS_COMMON = regex(_COMMON).fullmatch
_IS_RARE = regex(_RARE).fullmatch
_HAS_CUE = regex(_CUE).search
_GOES_ON = regex(rb"\.\d|-[[:xdigit:]]{4}").match
_OTHER_LABEL = regex(
    rb"(?:(?i:(?:\b|_)(?:order|invoice|tracking|shipment|parcel|ticket|booking|transaction|serial"
    rb"|reference|ref|sku|imei|ean|gtin|barcode|timestamp|phone|id)s?)|[a-z]I[dD])"
    rb"""(?i:[ _-]?(?:number|num|no\.?|id|code))?(?: is)?[ \t\x00"':=#/-]*$"""
).search
_ID_OF_CARD = regex(rb"(?:%b)[ _-]?(?i:id|ref\w*)\W*$" % _CUE).search
_IN_IBAN = regex(rb"\b[A-Z]{2}\d\d (?:[A-Z0-9]{4} )*$").search


def _before(text: bytes, start: int) -> bytes:
    return text[max(0, start - _NEAR) : start]


def _is_cued(text: bytes, start: int, end: int) -> bool:
    return _HAS_CUE(text[max(0, start - _NEAR) : end + _NEAR]) is not None


def _unbroken(text: bytes, start: int, end: int) -> Iterator[Span]:
    if luhn.checksum(text[start:end].decode()) == 0 and not _GOES_ON(text[end : end + 5]):
        before = _before(text, start)
        if not _OTHER_LABEL(before) or _ID_OF_CARD(before):
            yield start, end


def _unbroken_if_cued(text: bytes, start: int, end: int) -> Iterator[Span]:
    if _is_cued(text, start, end):
        yield from _unbroken(text, start, end)


def _grouped(text: bytes, start: int, end: int) -> Iterator[Span]:
    def is_card(first: int, last: int) -> bool:
        digits = text[first:last].translate(None, b" -")
        known = _IS_COMMON(digits) or (
            _IS_RARE(digits) and (len(digits) == 19 or _is_cued(text, first, last))
        )
        return bool(known) and luhn.checksum(digits.decode()) == 0

    # A group and its separator take five bytes, so four groups take 19.
    fours = [(at, min(at + 19, end)) for at in range(start, min(end, start + 11), 5)]
    if end - start < 5 * _MOST_GROUPS:
        whole = [(start, end)] if end - start > 19 else []
        within = fours[:1] + [(first, last) for first, last in fours[1:] if last - first == 19]
        spans = next(([span] for span in whole + within if is_card(*span)), [])
    elif (end - start) % 20 == 19 and all(is_card(at, at + 19) for at in range(start, end, 20)):
        spans = [(at, at + 19) for at in range(start, end, 20)]
    else:
        spans = [fours[0]] if _HAS_CUE(_before(text, start)) and is_card(*fours[0]) else []
    if spans and not _IN_IBAN(_before(text, start)) and not _GOES_ON(text[end : end + 5]):
        yield from spans


RULES = (
    Rule("card", rb"%b(%b)\b" % (_ALONE, _COMMON), _unbroken),
    Rule("card", rb"%b(%b)\b" % (_ALONE, _GROUPED), _grouped),
    Rule("card", rb"%b(%b|%b)\b" % (_NO_DECIMAL, _COMMON, _RARE), _unbroken_if_cued, needs=_CUE),
)
