"""The rules of CloudEvents 1.0 for context attributes, and for carrying them in headers."""

import re
from collections.abc import Callable, Mapping
from datetime import date
from ipaddress import IPv6Address
from typing import Any
from urllib.parse import unquote

from tailrace_schemas.errors import ErrorCode, Invalid

MAX_IDENTITY_BYTES = 1024
"""For each of `id` and `source`, which are stored with the run."""

REQUIRED = ("specversion", "id", "source", "type")

_NAME = re.compile(r"[a-z0-9]+")
_NONCHARACTERS = "".join(rf"\U{plane:04x}fffe\U{plane:04x}ffff" for plane in range(17))
_FORBIDDEN = re.compile(rf"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NONCHARACTERS}]")

# RFC 3986, appendix A. Possessive quantifiers keep every pattern here linear.
_PLAIN = r"A-Za-z0-9._~!$&'()*+,;=%\-"
_URI_REFERENCE = re.compile(
    rf"(?:(?P<scheme>[A-Za-z][A-Za-z0-9+.\-]*+):|(?![^/?#:]*+:))"
    rf"(?://(?:[{_PLAIN}:]*+@)?"
    rf"(?:\[(?:(?P<ipv6>[0-9A-Fa-f:.]++)|[vV][0-9A-Fa-f]++\.[{_PLAIN}:]++)\]|[{_PLAIN}]*+)"
    rf"(?::[0-9]*+)?(?![^/?#])|(?!//))"
    rf"[{_PLAIN}:@/]*+(?:\?[{_PLAIN}:@/?]*+)?(?:#[{_PLAIN}:@/?]*+)?"
)
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")

# RFC 3339, section 5.6.
_TIMESTAMP = re.compile(
    r"(\d{4})-(\d\d)-(\d\d)[Tt](?:[01]\d|2[0-3]):[0-5]\d:(?:[0-5]\d|60)(?:\.\d++)?"
    r"(?:[Zz]|[+-](?:[01]\d|2[0-3]):[0-5]\d)",
    re.ASCII,
)

# RFC 2045, section 5.1.
_TOKEN = r"[A-Za-z0-9!#$%&'*+.^_`{|}~\-]++"
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*+"')
_MEDIA_TYPE = re.compile(
    rf"{_TOKEN}/{_TOKEN}(?: *+; *+(?:{_TOKEN}=(?:{_TOKEN}|{_QUOTED.pattern}))?)*+"
)
_QUOTED_PAIR = re.compile(r"\\(.)")


def _uri_reference(text: str) -> re.Match[str] | None:
    match = _URI_REFERENCE.fullmatch(text)
    if match is None or _STRAY_PERCENT.search(text):
        return None
    if match["ipv6"]:
        try:
            IPv6Address(match["ipv6"])
        except ValueError:
            return None
    return match


def _is_uri(text: str) -> bool:
    match = _uri_reference(text)
    return match is not None and match["scheme"] is not None


def _is_timestamp(text: str) -> bool:
    match = _TIMESTAMP.fullmatch(text)
    if match is None:
        return False
    try:
        # The calendar repeats every 400 years, and `date` has no year 0.
        date(2000 + int(match[1]) % 400, int(match[2]), int(match[3]))
    except ValueError:
        return False
    return True


_CORE: dict[str, tuple[Callable[[str], object], str]] = {
    "specversion": ("1.0".__eq__, '"1.0"'),
    "id": (bool, "a non-empty string"),
    "source": (_uri_reference, 'a non-empty URI reference (RFC 3986), such as "/shop/orders"'),
    "type": (bool, "a non-empty string"),
    "subject": (bool, "a non-empty string"),
    "time": (_is_timestamp, 'an RFC 3339 timestamp, such as "2030-01-31T09:30:00Z"'),
    "datacontenttype": (_MEDIA_TYPE.fullmatch, 'a media type, such as "application/json"'),
    "dataschema": (_is_uri, "an absolute URI (RFC 3986)"),
}


def invalid(message: str) -> Invalid:
    return Invalid(ErrorCode.INVALID_EVENT, message)


def check_all(attributes: Mapping[str, Any]) -> None:
    """Raise Invalid unless these are the attributes of a valid event. None means absent."""
    for name in REQUIRED:
        if attributes.get(name) is None:
            missing = ", ".join(name for name in REQUIRED if attributes.get(name) is None)
            raise invalid(f"the CloudEvent is missing required attributes: {missing}")
    for name, value in attributes.items():
        if value is not None:
            check(name, value)


def check(name: str, value: object) -> None:
    if name in _CORE:
        fits, expected = _CORE[name]
        if not (isinstance(value, str) and value and fits(value)):
            raise invalid(f"the attribute {name!r} must be {expected}")
    elif name == "data" or not _NAME.fullmatch(name):
        raise invalid(
            f"{name[:64]!r} cannot name an attribute; use only lower-case letters and digits, "
            "and not the word 'data'"
        )
    elif not (isinstance(value, str) or (isinstance(value, int) and -(2**31) <= value < 2**31)):
        raise invalid(
            f"the attribute {name[:64]!r} must be a string, a boolean or a 32-bit integer"
        )

    if not isinstance(value, str):
        return
    if not value.isprintable() and (found := _FORBIDDEN.search(value)):
        raise invalid(f"the attribute {name[:64]!r} may not contain U+{ord(found[0]):04X}")
    if name in ("id", "source") and (size := len(value.encode())) > MAX_IDENTITY_BYTES:
        raise invalid(f"the attribute {name!r} is {size} bytes; the limit is {MAX_IDENTITY_BYTES}")


def from_header(name: str, value: str) -> str:
    """Undo the quoting and the percent-encoding that the HTTP and NATS bindings share."""
    value = value.strip(" \t")
    if value.startswith('"') and _QUOTED.fullmatch(value):
        value = _QUOTED_PAIR.sub(r"\1", value[1:-1])
    # Servers disagree on the character set of raw bytes, so accepting them would change an id.
    if value.isascii() and not _STRAY_PERCENT.search(value):
        try:
            return unquote(value, errors="strict")
        except UnicodeDecodeError:
            pass
    raise invalid(f"the header {name[:64]!r} must be percent-encoded UTF-8, with '%' as %25")
