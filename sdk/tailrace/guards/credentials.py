"""Secrets that are known by their place: in a URL, a header or an assignment.

The same places hold variables, types and placeholders in code and documentation, and those stay.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from tailrace.guards.redaction import MARKER_START, Finding
from tailrace.guards.scanner import WORD_START, Rule, Span, matches


def _compounds(firsts: bytes, joints: Sequence[bytes], last: bytes) -> Iterator[bytes]:
    return (first + joint + last for first, joint in product(firsts.split(), (b"", *joints)))


def _run_without(lead: bytes, stops: bytes) -> bytes:
    """A pattern for bytes other than `stops`, at least one, that do not begin with `lead`."""
    first = rb"\x%02x" % lead[0]
    otherwise = b"[^%b%b][^%b]*" % (stops, first, stops)
    if len(lead) == 1:
        return otherwise
    return b"%b|%b(?:%b)?" % (otherwise, first, _run_without(lead[1:], stops))


# In lower case, and none ends in another.
_PASSWORD_NAMES = (
    *b"password passwd passphrase _pwd ;pwd".split(),
    *_compounds(b"db pg sql redis smtp mail ftp admin user", [b"_"], b"pass"),
)
_SECRET_NAMES = (
    b"secret",
    *_compounds(b"api secret access private signing encryption", [b"_", b"-"], b"key"),
    *_compounds(b"access auth refresh api session bearer bot", [b"_", b"-"], b"token"),
)

# The parts of an assignment. The pattern here and the arrays of `assignment_sieve` both read these.
SHORTEST = 6
BLANK = rb"[ \t]"
QUOTE = rb"""["'\x00]"""
BRACKET = rb"[(\[{<]"
"""A bare value takes in one that follows it, and is then code."""
PUNCTUATION = b".:"
"""At the end of a bare value it is the sentence's, not the secret's."""
BARE = rb"""[^\x00-\x20"'`,;&<>()\[\]{}\\]"""
BARE_FIRST = BARE.replace(b"^", b"^=")
QUOTED = {rb"\x00": rb"[^\x00\s]", b'"': rb'[^"\x00\s]', b"'": rb"[^'\x00\s]"}
"""Each quote, and what may stand between two of them."""

_QUOTE = rb"\\*" + QUOTE
_ASSIGN = rb"(?:%b\]?)?%b*(?:[:=]|:=|=>)%b*" % (_QUOTE, BLANK, BLANK)
_IN_QUOTES = (b"%b%b{%d,}%b" % (it, inside, SHORTEST, it) for it, inside in QUOTED.items())
_UNQUOTED = rb"%b%b{%d,}%b?" % (BARE_FIRST, BARE, SHORTEST - 1, BRACKET)
_VALUE = rb"(%b|\\*%b|%b|%b)" % (*_IN_QUOTES, _UNQUOTED)

# A redacted text is scanned again, and RE2 passes over a marker faster than Python can refuse it.
_IN_URL = _run_without(MARKER_START, rb'\x00-\x20"/?#<>\\')

_STAND_IN = (
    rb"(?i)^(?:\$[a-z_]+|\$\w*_\w*|\$\(.*|%\(\w+\)s|%s|%\w+%|<.*>|\[.*\]|[*x._-]+)$"
    rb"|\{[\w{].*\}|\$\{|\*\*\*|\.\.\.|^(?:your|my)[_-][a-z_-]+$|(?-i:\[REDACTED:)"
)
_REFERENCE = (
    rb"^(?:[A-Z][A-Z0-9]*(?:_[A-Z]+\d*)+$|~?\.{0,2}/[\w.-]+/|[a-z]+://|arn:|\d{4}-\d\d-\d\d(?:T|$))"
)
_NAMES_ITSELF = rb"(?i)(?:^|[_.:/-])(?:pass(?:word|wd|phrase)?|secret|key|token)(?:$|[_.:/-])"
_CODE = BRACKET + (
    rb"$|^[*@$!-]*[A-Za-z_]\w*(?:(?:\??\.|::|->)[A-Za-z_]\w*)+[:)!?]?$"
    rb"|^_*[a-z]+\d*(?:_[a-z]+\d*)+$|^(?:bytes|u?int|float|base|sha|utf|argon)-?\d+[a-z]*$"
    rb"|^(?i:\w*(?:pass(?:word|wd)?|secret|key|token|str|bytes)[a-z_]*\d?)$"
)

_NO_VALUE = b"(?:%b)|%b" % (_STAND_IN, _REFERENCE)
TELLING_IF_BARE = (b"%b|%b" % (_NO_VALUE, _CODE),)
TELLING_IF_QUOTED = (_NO_VALUE, _NAMES_ITSELF)
TELLING_BYTES = (rb"\d", rb"[A-Za-z]", rb"[\x80-\xff]")
"""With its length and its quoting, these are all that is known of an assigned value."""

_AS_IN_CODE, _ELSEWHERE, _IS_NAME, _DIGIT, _LETTER, _NOT_ASCII = range(6)
_traits = matches(*TELLING_IF_BARE, *TELLING_IF_QUOTED, *TELLING_BYTES)

_is_no_password = matches(_STAND_IN, rb"^(?i:pass|passwd|password|pwd)$", rb"^\d+[,;|&]")  # A port.
_is_no_credential = matches(_STAND_IN, _REFERENCE, rb"^[A-Z]?[a-z_-]+\.?$|^[A-Z_]+$")
_has_digit = matches(rb"\d")


def _in_url(text: bytes, start: int, end: int) -> Sequence[Span]:
    return () if _is_no_password(text[start:end]) else ((start, end),)


def _in_header(text: bytes, start: int, end: int) -> Sequence[Span]:
    return () if _is_no_credential(text[start:end]) else ((start, end),)


def _after_bearer(text: bytes, start: int, end: int) -> Sequence[Span]:
    return _in_header(text, start, end) if _has_digit(text[start:end]) else ()


@dataclass(frozen=True, slots=True)
class Assigned:
    """A kind of secret that is known by the name that it is assigned to."""

    kind: str
    names: tuple[bytes, ...]
    shortest_word: int
    """Without a digit, a shorter value is more often a label."""

    def rule(self) -> Rule:
        pattern = rb"(?i:%b)%b%b" % (b"|".join(sorted(self.names)), _ASSIGN, _VALUE)
        return Rule(self.kind, pattern, self._confirm, sieve=_sieve)

    def is_secret(self, value: bytes, quoted: bool) -> bool:
        traits = _traits(value)
        if len(value) < SHORTEST or (_ELSEWHERE if quoted else _AS_IN_CODE) in traits:
            return False
        if not quoted:
            return _DIGIT in traits and _LETTER in traits
        if _DIGIT in traits:  # Some scripts put no spaces in prose.
            return _NOT_ASCII not in traits or _LETTER in traits
        is_long = len(value) >= self.shortest_word
        return is_long and _NOT_ASCII not in traits and _IS_NAME not in traits

    def _confirm(self, text: bytes, start: int, end: int) -> Sequence[Span]:
        given = text[start:end]
        escapes = len(given) - len(given.lstrip(b"\\"))
        if quoted := given[escapes] in b"\"'\0":
            unescaped = start + len(given[:-1].rstrip(b"\\"))
            start, end = start + escapes + 1, max(end - escapes - 1, unescaped)
        else:
            end = start + len(given.rstrip(PUNCTUATION))
        return ((start, end),) if self.is_secret(text[start:end], quoted) else ()


def _sieve(text: bytes) -> tuple[bytes, Sequence[Finding]]:
    from tailrace.guards.assignment_sieve import sift  # Most processes never need NumPy.

    return b"", sift(text)


ASSIGNED = (Assigned("password", _PASSWORD_NAMES, 12), Assigned("secret", _SECRET_NAMES, 24))

RULES = (
    Rule("password", rb"""://[^\x00-\x20"'/:@?#<>\[\]]*:(%b)@[\w\[]""" % _IN_URL, _in_url),
    Rule(
        "authorization",
        rb"(?i:authorization)%b(?:%b)?(?i:bearer|basic|token|bot|api-?key) +([\w.~+/:|-]{8,}=*)"
        % (_ASSIGN, _QUOTE),
        _in_header,
    ),
    Rule("azure_key", rb"AccountKey=([[:alnum:]+/]{40,}=*)"),
    Rule("authorization", WORD_START + rb"Bearer +(\w[\w.~+/-]{19,}=*)", _after_bearer),
    *(assigned.rule() for assigned in ASSIGNED),
)
