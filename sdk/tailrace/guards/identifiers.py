"""E-mail addresses, IBANs, US social security numbers and IP addresses."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from stdnum import numdb
from stdnum.iso7064 import mod_97_10
from stdnum.us import ssn

from tailrace.guards.labels import other_label
from tailrace.guards.redaction import Finding
from tailrace.guards.scanner import WORD_START, Rule, Span, before, matches, places

_ALONE = rb"(?:^|[^\w.+-]|\D[.-]|\\[nrt])"

# Letters of the alphabets that put spaces between words. In the others an address would run on.
_LETTER = rb"(?:[[:alnum:]]|[\xc3-\xd4][\x80-\xbf])"
_EMAIL = (
    rb"(?:\\[nrt]|^|[^\\])"
    rb"((?:%(letter)b|_)(?:%(letter)b|[_.%%+-]|'%(letter)b)*(?:@|%%40)"
    rb"(?:%(letter)b(?:%(letter)b|-)*\.)+(?:xn--[[:alnum:]]+|(?:[A-Za-z]|[\xd0\xd1][\x80-\xbf]){2,}))"
) % {b"letter": _LETTER}
_GAP = rb'[\x00\t\r\n ,;<>"]'
_is_no_mailbox = matches(
    rb"(?:^|%b)git@|@(?:self|this|cls|np|torch)\." % _GAP,  # A remote, or a product of matrices.
    rb"@v?\d+\.(?:\d+|x)\.",  # A package's version.
    rb"\.(?:png|jpe?g|gif|svg|webp|js|mjs|ts|css|json|ya?ml|txt|html?|service|socket|timer)"
    rb"(?:$|%b)" % _GAP,
)
_PLAIN_EMAIL = rb"\w[\w.+-]*@(?:[[:alnum:]][[:alnum:]-]*\.)+[A-Za-z]{2,}"
_LIST = rb"(?:^|%b)(?:%b%b+){8,}" % (_GAP, _PLAIN_EMAIL, _GAP)


def _email(text: bytes, start: int, end: int) -> Iterator[Span]:
    address = text[start:end]
    is_a_call = text.startswith(b"(", end) and not address.endswith((b".com", b".org", b".net"))
    if not (is_a_call or text.endswith(b"://", 0, start) or _is_no_mailbox(address)):
        yield start, end


def _mailing_lists(text: bytes) -> tuple[bytes, Sequence[Finding]]:
    """A sieve for runs of plain addresses, each run judged as a whole."""
    from tailrace.guards.columns import words_in  # Most processes never need NumPy.

    lists = [run for run in places(_LIST, text) if not _is_no_mailbox(text[run[0] : run[1]])]
    rest = bytearray(text)
    for start, end in lists:
        rest[start:end] = b" " * (end - start)
    return bytes(rest), words_in(text, lists, rb"[\w.+@-]", "email")


def _iban_shapes() -> bytes:
    """Each country's code with its own length, so that a hash is seldom even a candidate."""
    countries = defaultdict(list)
    for _, code, _, about, _ in numdb.get("iban").prefixes:
        countries[sum(map(int, re.findall(r"\d+", about["bban"])))].append(code)
    shapes = (
        rf"(?:{'|'.join(codes)})\d\d(?:[ -]?[A-Z0-9]){{{length}}}"
        for length, codes in countries.items()
    )
    return "|".join(shapes).encode()


def _iban(text: bytes, start: int, end: int) -> Iterator[Span]:
    number = text[start:end].translate(None, b" -").upper().decode()
    if mod_97_10.is_valid(number[4:] + number[:4]) and not _is_uuid(text[start : start + 14]):
        yield start, end


_is_uuid = matches(rb"^[[:xdigit:]]{8}-[[:xdigit:]]{4}-")
_SSN_CUE = rb"(?i:(?:\b|_)(?:ssn|ss#|ss no)|social[ _-]?sec)"
_goes_on = matches(rb"^[.-]\d|^-[A-Z]{2}")
_is_labelled = matches(other_label(rb"part|model|case|item|product|account|policy|batch|lot"))
_is_tax_id = matches(rb"(?i:(?:tax|taxpayer|national|ssn)[ _-]?id)\W*$")


def _ssn(text: bytes, start: int, end: int) -> Iterator[Span]:
    preceding = before(text, start)
    is_another = _is_labelled(preceding) and not _is_tax_id(preceding)
    if not (is_another or _goes_on(text[end : end + 3])):
        digits = text[start:end].translate(None, b" .-").decode()
        if ssn.is_valid(digits):
            yield start, end


_OCTET = rb"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_is_a_version = matches(
    rb"(?i:(?:\b|_)(?:v|ver|rev|release|build|firmware|section|clause|oid|sdk|chrome|edge?)|version|identifier)"
    rb"""s?\.?(?: is| to| of)?[ \t\x00"':=(/>]*$""",
    rb"[=~<>]=$|[\^\xa7] ?$",
)
_may_be_a_version = matches(
    rb"(?i:\b(?:(?:up|down)grad(?:e[ds]?|ing)|bump(?:ed)?|patch(?:ed)?|kernel|driver|macos|ios|bios)"
    rb"(?: from(?: [\d.]+ to)?| to| is)?:? )$"
)
_speaks_of_hosts = matches(
    rb"(?i:(?:\b|_)(?:ip|ipv4|addr|address|host|server|dns|client|ping|gateway|resolver|nameserver)"
    rb"(?:e?s)?(?:\b|_))|://$"
)
_is_nobodys = matches(rb"^(?:0|127|22[4-9]|2[3-5]\d)\.|\.0\.0$")
_version_goes_on = matches(rb"^\.\d|^[-+][A-Za-z]")


def _ipv4(text: bytes, start: int, end: int) -> Iterator[Span]:
    if _is_nobodys(text[start:end]) or _version_goes_on(text[end : end + 2]):
        return
    preceding = before(text, start)
    looks_like_a_version = end - start <= len("1.2.3.4") or _may_be_a_version(preceding)
    if not _is_a_version(preceding) and (not looks_like_a_version or _speaks_of_hosts(preceding)):
        yield start, end


# Only ranges that are given to hosts, which keeps out `x[1::2]` and `Face::add`.
_IPV6 = (
    rb"%(hex)b{3,4}(?::%(hex)b{1,4}){7}"
    rb"|(?:[23]%(hex)b{3}:%(hex)b{1,4}|(?i:f[cd]%(hex)b{2}|fe80))(?::%(hex)b{1,4}){0,6}"
    rb"::(?:%(hex)b{1,4}(?::%(hex)b{1,4}){0,5})?"
) % {b"hex": rb"[[:xdigit:]]"}


def _ipv6(text: bytes, start: int, end: int) -> Iterator[Span]:
    address = text[start:end]
    groups = len(address.replace(b":", b" ").split()) + (b"::" in address)
    if groups <= 8 and not text[end : end + 1].isalnum():
        yield start, end


RULES = (
    Rule("email", _EMAIL, _email, sieve=_mailing_lists),
    Rule("iban", rb"%b((?i:%b))\b" % (WORD_START, _iban_shapes()), _iban),
    Rule("ssn", rb"%b(\d{3}-\d\d-\d{4})\b" % _ALONE, _ssn, ahead=3),
    Rule("ssn", rb"%b[^\d\]]{0,32}(\d{3}[ .]?\d\d[ .]?\d{4})\b" % _SSN_CUE, _ssn, ahead=3),
    Rule(
        "ip", rb"(?:^|[^\w.-]|\D\.|\W-|\\[nrt])(%b(?:\.%b){3})\b" % (_OCTET, _OCTET), _ipv4, ahead=2
    ),
    Rule("ip", rb"(?:^|[^\w:]|[^[:xdigit:]:]:|\\[nrt])(%b)" % _IPV6, _ipv6),
)
