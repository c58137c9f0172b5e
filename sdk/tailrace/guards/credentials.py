"""Secrets that are known by their place: in a URL, a header or an assignment.

The same places hold variables, types and placeholders in code and documentation, and those stay.
"""

from collections.abc import Iterator
from functools import partial

from tailrace.guards.assignment_lists import AssignmentLists
from tailrace.guards.redaction import MARKER_START
from tailrace.guards.scanner import WORD_START, Rule, Span, matches

_QUOTE = rb"""\\*["'\x00]"""
_ASSIGN = rb"(?:%b\]?)?[ \t]*(?:[:=]|:=|=>)[ \t]*" % _QUOTE
_VALUE = (
    rb"(\x00[^\x00\s]{6,}\x00"
    rb'|\\*"[^"\x00\s]{6,}"'
    rb"|'[^'\x00\s]{6,}'"
    rb"""|[^\x00-\x20"'`,;&=<>()\[\]{}\\][^\x00-\x20"'`,;&<>()\[\]{}\\]{5,}[(\[{<]?)"""
)
_PASSWORD = rb"pass(?:word|wd|phrase)|[_;]pwd|(?:db|pg|sql|redis|smtp|mail|ftp|admin|user)_?pass"
_SECRET = (
    rb"secret|(?:api|secret|access|private|signing|encryption)[_-]?key"
    rb"|(?:access|auth|refresh|api|session|bearer|bot)[_-]?token"
)

_TEMPLATE = (
    rb"(?i)^(?:\$[a-z_]+|\$\w*_\w*|\$\(.*|%\(\w+\)s|%s|%\w+%|<.*>|\[.*\]|[*x._-]+)$"
    rb"|\{[\w{].*\}|\$\{|\*\*\*|\.\.\.|^(?:your|my)[_-][a-z_-]+$"
)
_REFERENCE = (
    rb"^(?:[A-Z][A-Z0-9]*(?:_[A-Z]+\d*)+$|~?\.{0,2}/[\w.-]+/|[a-z]+://|arn:|\d{4}-\d\d-\d\d(?:T|$))"
)
_names_itself = matches(
    rb"(?i)(?:^|[_.:/-])(?:pass(?:word|wd|phrase)?|secret|key|token)(?:$|[_.:/-])"
)
_CODE = (
    rb"[(\[{<]$|^[*@$!-]*[A-Za-z_]\w*(?:(?:\??\.|::|->)[A-Za-z_]\w*)+[:)!?]?$"
    rb"|^_*[a-z]+\d*(?:_[a-z]+\d*)+$|^(?:bytes|u?int|float|base|sha|utf|argon)-?\d+[a-z]*$"
    rb"|^(?i:\w*(?:pass(?:word|wd)?|secret|key|token|str|bytes)[a-z_]*\d?)$"
)
# For values on lines of their own: whatever could keep `_assigned` from finding a secret.
_DOUBT = rb"(?:%b)|%b|%b|^[^\d\n]+$|^[^A-Za-z\n]+$" % (_TEMPLATE, _REFERENCE, _CODE)

_is_template = matches(_TEMPLATE)
_is_reference = matches(_REFERENCE)
_is_code = matches(_CODE)
_is_word = matches(rb"^[A-Z]?[a-z_-]+\.?$|^[A-Z_]+$")
_is_port_then_field = matches(rb"^\d+[,;|&]")
_has_digit = matches(rb"\d")
_has_letter = matches(rb"[A-Za-z]")


def _is_stand_in(value: bytes) -> bool:
    return MARKER_START in value or _is_template(value) is not None


def _in_url(text: bytes, start: int, end: int) -> Iterator[Span]:
    value = text[start:end]
    spelt_out = value.lower() in (b"pass", b"passwd", b"password", b"pwd")
    if not (spelt_out or _is_stand_in(value) or _is_port_then_field(value)):
        yield start, end


def _in_header(text: bytes, start: int, end: int) -> Iterator[Span]:
    value = text[start:end]
    if not (_is_stand_in(value) or _is_word(value) or _is_reference(value)):
        yield start, end


def _after_bearer(text: bytes, start: int, end: int) -> Iterator[Span]:
    if _has_digit(text[start:end]):
        yield from _in_header(text, start, end)


def _assigned(text: bytes, start: int, end: int, *, may_be_words: bool) -> Iterator[Span]:
    given = text[start:end]
    quoted = given.lstrip(b"\\")[:1] in (b'"', b"'", b"\0")
    if quoted:
        escapes = len(given) - len(given.lstrip(b"\\"))
        start, end = start + escapes + 1, end - escapes - 1
    else:
        end = start + len(given.rstrip(b".:"))  # The sentence's, not the secret's.
    value = text[start:end]
    if len(value) < 6 or _is_stand_in(value) or _is_reference(value):
        return
    if not quoted:
        secret = _has_digit(value) and _has_letter(value) and not _is_code(value)
    elif _has_digit(value):
        secret = value.isascii() or _has_letter(value)  # Some scripts put no spaces in prose.
    else:
        # Without a digit, a short value is more often a label, and a long one may be a name.
        long = len(value) >= (12 if may_be_words else 24)
        secret = long and value.isascii() and not _names_itself(value)
    if secret:
        yield start, end


RULES = (
    Rule("password", rb"""://[^\x00-\x20"'/:@?#<>\[\]]*:([^\x00-\x20"/?#<>\\]+)@[\w\[]""", _in_url),
    Rule(
        "authorization",
        rb"(?i:authorization)%b(?:%b)?(?i:bearer|basic|token|bot|api-?key) +([\w.~+/:|-]{8,}=*)"
        % (_ASSIGN, _QUOTE),
        _in_header,
    ),
    Rule("azure_key", rb"AccountKey=([[:alnum:]+/]{40,}=*)"),
    Rule("authorization", WORD_START + rb"Bearer +(\w[\w.~+/-]{19,}=*)", _after_bearer),
    Rule(
        "password",
        rb"(?i:%b)%b%b" % (_PASSWORD, _ASSIGN, _VALUE),
        partial(_assigned, may_be_words=True),
        sieve=AssignmentLists("password", _PASSWORD, _DOUBT),
    ),
    Rule(
        "secret",
        rb"(?i:%b)%b%b" % (_SECRET, _ASSIGN, _VALUE),
        partial(_assigned, may_be_words=False),
        sieve=AssignmentLists("secret", _SECRET, _DOUBT),
    ),
)
