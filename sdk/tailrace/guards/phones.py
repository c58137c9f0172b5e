"""Phone numbers: by their country code, by a shape that little else has, or by the words nearby.

`phonenumbers` knows each country's lengths. Its own matcher is not used: it backtracks, and needs
to be told the country.
"""

from collections.abc import Iterator
from functools import cache

import phonenumbers

from tailrace.guards.labels import other_label
from tailrace.guards.scanner import Rule, Span, before, matches, regex

_ALONE = rb"(?:^|[^\w.+/#-]|[A-Za-z]\.|\\[nrt])"
_NOT_IN_A_ROW = rb"(?:^|[^\w.+/# -]|(?:^|\D) |[A-Za-z]\.|\\[nrt])"
_GAP = rb"(?:[ .-]|\xc2\xa0|\xe2\x80[\x87\x89\x90-\x93\xaf])"
_AREA = rb"\(\d{2,5}\)%b?" % _GAP
_NEXT_DIGIT = rb"(?:(?:%(gap)b|%(gap)b?\(|\)%(gap)b?)?\d)" % {b"gap": _GAP}

# Every shape is bounded, as RE2 finds a group in a short match much faster than in a long one.
_INTERNATIONAL = rb"(?:\+[1-9]|\(\+[1-9]\d{0,2}\) ?\d)%b{6,22}" % _NEXT_DIGIT
_DIALLED_ABROAD = rb"00[1-9]\d{0,2}[ -]\d%b{5,22}" % _NEXT_DIGIT
_NORTH_AMERICAN = (
    rb"(?:(?:00)?1[ .-]?)?"
    rb"(?:\(\d{3}\) ?\d{3}[ .-]?\d{4}|\d{3}-\d{3}-\d{4}|\d{3}\.\d{3}\.\d{4}|[2-9]\d\d \d{3}-\d{4})"
)
_ZERO_AND_SPACES = rb"0[1-9]\d{0,3}(?: \d{2,8}){2,6}"
_ZERO_OTHERWISE = rb"0[1-9]\d{0,3}(?:(?:-\d{2,4}){2,6}|(?:\.\d\d){4})|0[1-9]\d{1,3}[ /]\d{6,8}"
_WITH_AREA = rb"%b\d{3,5}(?:[ -]\d{2,4}){1,2}" % _AREA
_WITH_TRUNK_EIGHT = rb"8(?: ?\(\d{3,5}\) ?|[ -]\d{3}[ -])\d{1,3}-\d\d-\d\d"
_OTHER_SHAPES = b"|".join((_ZERO_OTHERWISE, _WITH_TRUNK_EIGHT, _WITH_AREA))
# The rows of a table of numbers are mostly too long for a phone's.
_SHORT_ROW = rb"0(?: ?\d){8,11}(?:$|[^\d ]| \d?(?:$|\D))"
_ANY = rb"(?:%(area)b\d\d%(next)b{3,14}|\d\d%(next)b{5,14})" % {
    b"area": _AREA,
    b"next": rb"(?:(?:%b|/)?\d)" % _GAP,
}

_DEVICE = (
    rb"(?:(?:tele|cell|smart)?phones?|tel|telefono?|t\xc3\xa9l|mobile?|mob|cell|fax|whatsapp|sms"
    rb"|landline|hotline|helpline|msisdn|voicemail|m(?:o|\xc3\xb3)vil|cel+ulare?|telefone|telefoon"
    rb"|tel\xc3\xa9fono|t\xc3\xa9l\xc3\xa9phone|telem\xc3\xb3vel|(?:telefon|handy|ruf)nummer)"
)
# RE2 knows neither the cases nor the edges of words in these scripts, and some have no spaces.
_IN_OTHER_SCRIPTS = b"|".join(
    "".join(rf"\x{byte:02x}" for byte in word.encode()).encode()
    for word in "елефон воните 电话 電話 手机 手機 携帯 전화 휴대폰 هاتف फ़ोन फोन".split()  # noqa: SIM905
)
_VERB = rb"(?:call|text|ring|dial|reach|contact|messag|phon)(?:e?s|e?d|ing|e)?"
_NOUN = rb"(?:my|his|her|our|their|your|contact|callback|home|work|office|direct|new) number"
# Not before "]", or each marker would vouch for the next number.
_NAMED = rb"(?:(?i:(?:\b|_|\\[nrt])(?:%b|%b))|[a-z]Phone)(?i:numbers?)?" % (_DEVICE, _NOUN)
_ASKED = rb"(?i:\b%b(?:(?: [a-z']+){0,4} (?:at|on|to)| me| us| back)?:? )" % _VERB
_CUED = rb"""(?:%b(?:[^[:alnum:]\]][^\d\]\n\x00]{0,24}?)??(?:\x00: ?\[?\x00?|[^\w.+/-])|%b)""" % (
    _NAMED,
    _ASKED,
)
_CUED_IN_OTHER_SCRIPTS = rb"(?:%b)(?:[^\d\]\n\x00]{0,24}?[^\w.+/\]\n\x00-])??" % _IN_OTHER_SCRIPTS
_LABEL_AFTER = rb"[ (-]{1,3}(?i:%b|office|home|work)(?:[^\w :]|$)" % _DEVICE

_NOT_DIGITS = bytes(byte for byte in range(256) if not 48 <= byte <= 57)
_FEWEST, _MOST = 7, 15
_AHEAD = 20

_extension = regex(rb"(?i:,? ?(?:x|ext\.?|extension) ?)\d{1,6}\b").match
_goes_on = matches(rb"^(?:\w|[.:/,-]\d|%| ?(?:ms|bytes|[KMG]i?B|USD|EUR|GBP)\b)")
_is_labelled = matches(
    other_label(rb"isbn|part|model|case|item|account|policy|version|build|zip|code|price|total"),
    rb"(?:[$#]|\xe2\x82\xac|\xc2\xa3) ?$",
)
_is_a_quantity = matches(
    rb"(?i:\b(?:revenue|sales|profit|income|turnover|cost|budget|spend|traffic|volume|count|users"
    rb"|subscribers|downloads|installs|views|visits)s?"
    rb"(?: (?:is|are|was|were|of|to|by|hit|reached|rose|grew|fell|about|over)){0,3}:? )$"
)
_is_a_padded_row = matches(rb"^0\d{2,3}(?: 0\d{2,3}){2,}$")
_is_something_else = matches(
    rb"^(?:19|20)\d\d[./-][01]?\d[./-][0-3]?\d(?: |$)|^[0-3]?\d[./ -][0-3]?\d[./ -](?:19|20)\d\d\b",
    rb"^(?:19|20)\d\d(?:\D{1,3}(?:19|20)\d\d)+$|^(?:19|20)\d\d[01]\d[0-3]\d$",
    rb"^\+?\d+\.\d+$|^\d{1,3}(?:\.\d{1,3}){3}$",
    rb"^\d{1,3}(?:[ .]000){2,}$|^\d{5}-\d{4}$",
)


@cache
def _is_possible(first_digits: bytes, length: int) -> bool:
    """The country code, a trunk prefix and the length decide it, so few answers are ever needed."""
    number = "+" + first_digits.decode().ljust(length, "5")
    try:
        reason = phonenumbers.is_possible_number_with_reason(phonenumbers.parse(number))
    except phonenumbers.NumberParseException:
        return False
    return reason == phonenumbers.ValidationResult.IS_POSSIBLE


def _whole(text: bytes, start: int, end: int) -> Iterator[Span]:
    """The number with its extension, unless it is part of something longer."""
    following = text[end : end + _AHEAD]
    if (b"x" in following or b"X" in following) and (extension := _extension(following)):
        yield start, end + extension.end()
    elif not _goes_on(following):
        yield start, end


def _international(text: bytes, start: int, end: int) -> Iterator[Span]:
    # A number may be followed by another, such as a year: groups are dropped until it fits.
    number = text[start:end]
    while len(digits := number.replace(b"(0)", b"").translate(None, _NOT_DIGITS)) >= _FEWEST:
        digits = digits.removeprefix(b"00")
        if len(digits) <= _MOST and _is_possible(digits[:4], len(digits)):
            if not _is_something_else(number.removeprefix(b"+")):
                yield from _whole(text, start, start + len(number))
            return
        number = number.rpartition(b" ")[0]


def _dialled_abroad(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Zeros also pad ids and tables, so this must be a number from end to end."""
    if not _is_labelled(before(text, start)):
        yield from (span for span in _international(text, start, end) if span[1] >= end)


def _unlabelled(text: bytes, start: int, end: int) -> Iterator[Span]:
    if not _is_labelled(before(text, start)):
        yield from _whole(text, start, end)


def _national(text: bytes, start: int, end: int, lengths: range) -> Iterator[Span]:
    number = text[start:end]
    if len(number.translate(None, _NOT_DIGITS)) in lengths and not _is_something_else(number):
        yield from _unlabelled(text, start, end)


def _uncued(text: bytes, start: int, end: int) -> Iterator[Span]:
    for span in _national(text, start, end, range(9, 13)):
        if not _is_a_padded_row(text[start:end]):
            yield span


def _cued(text: bytes, start: int, end: int) -> Iterator[Span]:
    # Grouped, or after a zero, it is a phone number all the same: "phone sales: 555 0100".
    is_bare = text[start:end].isdigit() and end - start < 10 and not text.startswith(b"0", start)
    if not (is_bare and _is_a_quantity(before(text, start))):
        yield from _national(text, start, end, range(_FEWEST, _MOST))


RULES = (
    Rule("phone", rb"(?:^|[^\w+.-]|\\[nrt])(%b)" % _INTERNATIONAL, _international, ahead=_AHEAD),
    Rule("phone", rb"%b(%b)" % (_NOT_IN_A_ROW, _DIALLED_ABROAD), _dialled_abroad, ahead=_AHEAD),
    Rule("phone", rb"%b(%b)" % (_ALONE, _NORTH_AMERICAN), _unlabelled, ahead=_AHEAD),
    Rule(
        "phone",
        rb"%b(%b|%b)" % (_NOT_IN_A_ROW, _ZERO_AND_SPACES, _OTHER_SHAPES),
        _uncued,
        ahead=_AHEAD,
        needs=rb"%b(?:%b|%b)" % (_NOT_IN_A_ROW, _SHORT_ROW, _OTHER_SHAPES),
    ),
    Rule("phone", rb"%b(%b)" % (_CUED, _ANY), _cued, ahead=_AHEAD),
    Rule("phone", rb"%b(%b)" % (_CUED_IN_OTHER_SCRIPTS, _ANY), _cued, ahead=_AHEAD),
    Rule("phone", rb"%b(%b)%b" % (_NOT_IN_A_ROW, _ANY, _LABEL_AFTER), _cued, ahead=_AHEAD),
)
