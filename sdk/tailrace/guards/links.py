"""Links and images that lead outside a list of hosts.

A client that shows an image fetches its address, and with it whatever a model put there. Renderers
disagree on odd addresses, so nothing is decoded: an address passes only if it is plainly relative,
or plainly on an allowed host.
"""

import heapq
from collections.abc import Iterable, Iterator

from tailrace.guards.redaction import Finding
from tailrace.guards.scanner import matches, regex

_ATTRIBUTE = rb"(?i:\b(?:src|srcset|href|action|formaction|poster|background|ping))\s*=\s*"
# Each matches only up to where an address begins, so that one address cannot hide the next.
_MARKUP = rb"\][(:]\s*|%b|(?i:\burl\(\s*)" % _ATTRIBUTE
_SCHEME = rb"(?i:\b[a-z][a-z0-9+.-]{1,30}://|\bwww\.)"
_in_markup = regex(_MARKUP).finditer
_in_prose = regex(rb"(%b)|(?:^|[^\w:/])(//)[\w%%-]+\." % _SCHEME).finditer
_to_its_end = regex(rb"""[^\s\x00<>"')]*""").match
_authority = regex(rb"(?i)(?:(?:https?:)?//|(www\.))([^/?#\s\x00]*)").match
_host = regex(rb"""(?i)([a-z0-9.-]*[a-z0-9])(?::\d+)?[.,;:!)"'*_~`]*(?:$|[\[\]<>|])""").match
_is_not_relative = matches(
    rb"^[[:alnum:]+.-]*(?::\S|[&\\\x01-\x08\x0e-\x1f])|^[\x01-\x20]|^/[/\\&]|^(?i:www\.)"
)

ADDRESS = regex(
    rb"""(?:%b)(?:"[^"]*|'[^']*|<[^>]*|[^\s\x00]*)|(?:%b|//)[^\s\x00]*""" % (_MARKUP, _SCHEME)
)
"""All that is read to judge one address."""

_WINDOW = 1024
_LONGEST_AUTHORITY = 300
_CLOSERS = {b"<": b">", b'"': b'"', b"'": b"'"}


class Hosts:
    """`example.com` is that host alone, and `*.example.com` is any below it."""

    def __init__(self, allowed: Iterable[str]) -> None:
        hosts = [host.lower().encode() for host in allowed]
        self._exact = set(hosts)
        self._below = tuple(host[1:] for host in hosts if host.startswith(b"*."))

    def outside(self, text: bytes) -> Iterator[Finding]:
        reached = 0
        for start, address in heapq.merge(_bare(text), _marked_up(text)):
            if start >= reached and not self._allows(address):
                reached = max(_to_its_end(text, start).end(), start + 1)
                yield start, reached, "link"

    def _allows(self, address: bytes) -> bool:
        if (absolute := _authority(address)) is None:
            return not _is_not_relative(address)
        authority = (absolute[1] or b"") + absolute[2]
        if b"@" in authority or len(authority) > _LONGEST_AUTHORITY:
            return False
        if (plain := _host(authority)) is None:
            return False
        host = plain[1].lower()
        return host in self._exact or host.endswith(self._below)


def _bare(text: bytes) -> Iterator[tuple[int, bytes]]:
    for found in _in_prose(text):
        start = max(found.start(1), found.start(2))
        yield start, text[start : start + _WINDOW]


def _marked_up(text: bytes) -> Iterator[tuple[int, bytes]]:
    for found in _in_markup(text):
        start = found.end()
        if closer := _CLOSERS.get(text[start : start + 1]):
            start += 1
            quoted, closed, _ = text[start : start + _WINDOW].partition(closer)
            # A browser drops line breaks and tabs from an address, and a space does not end it.
            address = quoted.translate(None, b"\t\r\n").strip().replace(b" ", b"%20")
            yield start, address if closed or len(address) > _LONGEST_AUTHORITY else b"\\"
        else:
            yield start, text[start : start + _WINDOW]
