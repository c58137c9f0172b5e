"""The secret values that this process knows, and their removal from text.

They are kept for the life of the process: code may keep a secret, even one that has since been
rotated, and leak it in a later call.
"""

import base64
import json
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, quote_plus

REDACTED = "[REDACTED:secret]"

DISTINCTIVE = 12
"""A shorter secret may be an ordinary word, so it leaves only the text of a tenant that read it."""


class Scrubber:
    """One pass over a text, however many secrets there are, and none if there are none."""

    def __init__(self) -> None:
        self._secrets: set[str] = set()
        self._spellings: set[bytes] = set()
        self._pattern: Any = None
        self._changing = threading.RLock()

    def add(self, secret: str) -> None:
        if secret and secret not in self._secrets:
            with self._changing:
                self._spellings.update(map(_encoded, _spellings(secret)))
                self._pattern = None
                self._secrets.add(secret)

    def scrub(self, text: str) -> str:
        if not self._secrets:
            return text
        raw = _encoded(text)
        scrubbed, found = (self._pattern or self._compiled()).subn(REDACTED.encode(), raw)
        return scrubbed.decode(errors="surrogatepass") if found else text

    def _compiled(self) -> Any:
        import re2  # type: ignore[import-untyped]

        options = re2.Options()
        options.encoding = re2.Options.Encoding.LATIN1
        options.longest_match = True  # One secret may begin with another.
        options.max_mem = 1 << 30
        options.log_errors = False  # The pattern is the secrets.
        with self._changing:
            self._pattern = re2.compile(b"|".join(map(re2.escape, self._spellings)), options)
            return self._pattern


_distinctive = Scrubber()
_short: dict[str, Scrubber] = {}


def hide(secret: str, read_by: str | None = None) -> None:
    """From now on, remove this value. `read_by` is the tenant whose code was given it."""
    if len(secret.strip()) >= DISTINCTIVE:
        _distinctive.add(secret)
    elif read_by is not None:
        (_short.get(read_by) or _short.setdefault(read_by, Scrubber())).add(secret)


def scrub(text: str, tenant: str | None = None) -> str:
    """A tenant's text without secrets. With no tenant, as for a log, without anyone's."""
    text = _distinctive.scrub(text)
    for owner in list(_short) if tenant is None else [tenant]:
        if owner in _short:
            text = _short[owner].scrub(text)
    return text


def _spellings(secret: str) -> set[str]:
    """As it is, and as it appears in JSON, in a `repr`, in a URL and in Base64."""
    bare = secret.strip() or secret
    escaped = _escapes(bare)
    # An error's message, or a tool's result, often quotes JSON that is then escaped again.
    twice = {again for once in escaped for again in _escapes(once)}
    raw = _encoded(bare)
    in_url = quote(raw), quote(raw, safe=""), quote_plus(raw)
    as_bytes = repr(raw)[2:-1], repr(raw + b'"')[2:-2]
    return {bare, *as_bytes, *escaped, *twice, *in_url, *_in_base64(raw)}


def _escapes(text: str) -> set[str]:
    # `repr` escapes a single quote only beside a double one, which may be outside the secret.
    quoted = json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text)
    return {*(each[1:-1] for each in quoted), repr(text + '"')[1:-2]}


def _in_base64(raw: bytes) -> Iterator[str]:
    """At each of the three alignments, the characters that depend on the secret alone."""
    for start in range(3) if len(raw) >= DISTINCTIVE else ():
        whole = raw[start : len(raw) - (len(raw) - start) % 3]
        yield base64.b64encode(whole).decode()


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
