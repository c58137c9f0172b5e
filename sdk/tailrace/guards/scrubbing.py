"""Redacting until a text scans clean, and what needs no policy: scans and telemetry."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from tailrace.guards.redaction import (
    Finding,
    NumbersUnder,
    decoded,
    encoded,
    merged,
    rewrite,
    view_of,
)
from tailrace_schemas.checks import ScanFinding

if TYPE_CHECKING:
    from tailrace.guards.ner import NameFinder

type Find = Callable[[bytes], Sequence[Finding]]

MOST_PASSES = 8

_TYPES = {
    "email": "EMAIL_ADDRESS",
    "phone": "PHONE_NUMBER",
    "card": "CREDIT_CARD",
    "iban": "IBAN_CODE",
    "ssn": "US_SSN",
    "ip": "IP_ADDRESS",
    "place": "GPE",
}


class NeverClean(Exception):
    """The text is built so that each redaction exposes more."""


def scrub(
    text: bytes, in_json: bool, find: Find, numbers: NumbersUnder = lambda _: True
) -> tuple[bytes, set[str]]:
    """The redacted text, and the kinds that were found.

    Removing one thing can expose its neighbour, so only a text that scans clean is let out.
    The cap keeps a text built to do that again and again from taking quadratic time.
    """
    kinds: set[str] = set()
    for _ in range(MOST_PASSES):
        findings = find(view_of(text, in_json))
        if not findings:
            return text, kinds
        text, found = rewrite(text, in_json, findings, numbers=numbers)
        if not found:  # All were JSON numbers that stay.
            return text, kinds
        kinds |= found
    raise NeverClean


def find_sensitive(text: bytes) -> Sequence[Finding]:
    """Secrets, and the personal data that patterns can find."""
    from tailrace.guards.rules import default_scanner, personal_scanner

    secrets, personal = default_scanner().find(text), personal_scanner().find(text)
    return merged([*secrets, *personal]) if secrets and personal else secrets or personal


def redact_for_telemetry(text: str) -> str:
    """The text without its secrets and personal identifiers, for a log line or a span."""
    return _redacted(text, find_sensitive)


def redact_secrets(text: str) -> str:
    """The text without the secrets and card numbers that are known by their shape."""
    from tailrace.guards.rules import default_scanner

    return _redacted(text, default_scanner().find)


def _redacted(text: str, find: Find) -> str:
    try:
        redacted, kinds = scrub(encoded(text), False, find)
    except NeverClean:
        return "[REDACTED:text]"
    return decoded(redacted) if kinds else text


def scan(
    text: str, names: "NameFinder | None" = None, deadline: float = math.inf
) -> list[ScanFinding]:
    """Where the text holds secrets and personal data; with `names`, people and places too.

    A model that is still reading when `time.monotonic()` passes `deadline` raises TimeoutError.
    """
    raw = encoded(text)
    findings = [*find_sensitive(raw)]
    for window in names.windows(raw) if names else ():
        if time.monotonic() > deadline:
            raise TimeoutError
        findings += window
    return list(_in_code_points(raw, merged(findings)))


def _in_code_points(text: bytes, findings: list[Finding]) -> Iterator[ScanFinding]:
    done = characters = 0
    for start, end, kind in findings:
        first = characters + len(decoded(text[done:start]))
        done, characters = end, first + len(decoded(text[start:end]))
        yield ScanFinding(first, characters, _TYPES.get(kind) or kind.upper())
