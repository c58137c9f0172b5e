"""Reversible placeholders: a model sees `<EMAIL_1>`, and a tool gets the real value."""

import re
from collections import Counter
from collections.abc import Mapping

from tailrace.guards.redaction import (
    Finding,
    TooDeep,
    decoded,
    encoded,
    escape,
    is_json,
    marker,
    rewrite,
    view_of,
)

MAX_PLACEHOLDERS = 1000
"""For one run, as each of its checks carries them all. Further values are redacted for good."""

# Of bounded length, so it cannot backtrack; `restore` then needs no RE2.
_PLACEHOLDER = re.compile(rb"<(?:EMAIL|PHONE|IBAN|SSN|IP|PERSON|PLACE)_\d{1,4}>")
_is_valid_json = is_json


def lookalikes(text: bytes) -> list[Finding]:
    return [(*found.span(), "placeholder") for found in _PLACEHOLDER.finditer(text)]


class Issuer:
    """Gives each value one placeholder. A kind in capitals gets one, and any other a marker."""

    def __init__(self, known: Mapping[str, str]) -> None:
        self._of_value = {value: placeholder for placeholder, value in known.items()}
        self._taken = set(known)
        self._last: Counter[str] = Counter()
        self.new: dict[str, str] = {}

    def mark(self, found: bytes, kind: str) -> bytes:
        if not kind.isupper():
            return marker(found, kind)
        value = decoded(found)
        if value not in self._of_value:
            if len(self._taken) >= MAX_PLACEHOLDERS:
                return marker(found, kind.lower())
            placeholder = self._of_value[value] = self._next(kind)
            self.new[placeholder] = value
        return self._of_value[value].encode()

    def _next(self, kind: str) -> str:
        while True:
            self._last[kind] += 1
            if (placeholder := f"<{kind}_{self._last[kind]}>") not in self._taken:
                self._taken.add(placeholder)
                return placeholder


def combined(known: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str] | None:
    """A run's placeholders with a verdict's new ones.

    None if a check that ran beside this one has meanwhile given out one of the placeholders, or
    taken one of the values. The verdict must then be dropped, and the check made again.
    """
    both = {**known, **new}
    agree = all(both[placeholder] == value for placeholder, value in known.items())
    return both if agree and len(set(both.values())) == len(both) else None


def restore(text: str, placeholders: Mapping[str, str], is_json: bool = False) -> str:
    """The text with real values in place of known placeholders. JSON stays JSON."""
    if not placeholders:
        return text
    raw = encoded(text)
    try:
        in_json = is_json and _is_valid_json(raw)
    except TooDeep:
        in_json = False

    def value_of(found: bytes, _: str) -> bytes:
        if (value := placeholders.get(found.decode())) is None:
            return found
        # What only wraps JSON, as a code fence does, is parsed later.
        return escape(encoded(value)) if is_json and not in_json else encoded(value)

    findings = lookalikes(view_of(raw, in_json))
    return decoded(rewrite(raw, in_json, findings, value_of)[0]) if findings else text
