"""Judging lines that each assign one plain value, such as an environment's, all at once."""

import re
from itertools import accumulate, compress, repeat

from tailrace.guards.redaction import Finding
from tailrace.guards.scanner import places

_BARE = rb"[[:alnum:]_!#$%*+/?@^|~-]"
_BARE_VALUE = rb"%b(?:%b|[.:=]){4,}(?:%b|=)" % (_BARE, _BARE, _BARE)
_QUOTED_VALUE = rb"(?:(?:%b|[.:=,;&<>(){}]){6,}|\[REDACTED:\w+\])" % _BARE
_LINE = rb"""[\w. \t-]*(?i:%%b)[ \t]*[:=][ \t]*(?:%b|"%b"|'%b')\r?\n""" % tuple(
    value.replace(b"%", b"%%") for value in (_BARE_VALUE, _QUOTED_VALUE, _QUOTED_VALUE)
)
_leads_and_values = re.compile(rb"""(?m)^([^:=]*+[:=][ \t]*+["']?+)([^\s"'\[]++)""").split


class AssignmentLists:
    """A sieve for the rule whose names are `names`. A value in which `doubt` is found is left to
    that rule, and any other is a secret."""

    def __init__(self, kind: str, names: bytes, doubt: bytes) -> None:
        self._kind = kind
        self._lists = rb"(?m:^)(?:%b){8,}" % (_LINE % names)
        self._doubt = rb"(?m)%b" % doubt

    def __call__(self, text: bytes) -> tuple[bytes, list[Finding]]:
        rest = bytearray(text)
        findings: list[Finding] = []
        for start, end in places(self._lists, text):
            rest[start:end] = b"\n" * (end - start)
            pieces = _leads_and_values(text[start:end])  # Between, lead, value, between, ...
            if not (values := pieces[2::3]):
                continue
            edges = list(accumulate(map(len, pieces), initial=start))
            is_sure = [True] * len(values)
            for doubtful in self._doubtful(b"\n".join(values)):
                is_sure[doubtful] = False
                first, last = edges[3 * doubtful + 1], edges[3 * doubtful + 3] + 1
                rest[first:last] = text[first:last]
            findings += compress(zip(edges[2::3], edges[3::3], repeat(self._kind)), is_sure)
        return bytes(rest), findings

    def _doubtful(self, values: bytes) -> list[int]:
        """The numbers of those lines."""
        starts = [0, *(start for start, _ in places(self._doubt, values))]
        return list(accumulate(map(values.count, repeat(b"\n"), starts, starts[1:])))
