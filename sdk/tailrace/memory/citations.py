"""How a hit is cited, and the check that an answer cites only what was retrieved."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote, unquote

from tailrace_schemas.retrieval import Hit

_RESERVED = re.compile(r"[\[\]#%,;\s]")
_BRACKETS = re.compile(r"\[([^\[\]\n]*+)\]")
_SPAN = re.compile(r"\s*+([^#]++)#([0-9]{1,12})[-\u2013]([0-9]{1,12})\s*+")


@dataclass(frozen=True, slots=True)
class Citation:
    document_id: str
    start: int
    end: int
    passage: str | None
    """The cited text; None unless it was all retrieved."""

    @property
    def is_supported(self) -> bool:
        return self.passage is not None


def cite(document_id: str, start: int, end: int) -> str:
    return f"[{_RESERVED.sub(lambda found: quote(found[0]), document_id)}#{start}-{end}]"


def check_citations(answer: str, hits: Iterable[Hit]) -> list[Citation]:
    """Each distinct citation in the answer, in order. It is supported if it lies within one hit.

    This shows that the model was given the passage, not that the passage bears out its claim.
    """
    retrieved = defaultdict(list)
    for hit in hits:
        retrieved[hit.document_id].append(hit)

    def checked(document_id: str, start: int, end: int) -> Citation:
        for hit in retrieved[document_id]:
            if hit.start <= start < end <= hit.end or (start, end) == (hit.start, hit.end):
                passage = hit.text[start - hit.start : end - hit.start]
                return Citation(document_id, start, end, passage)
        return Citation(document_id, start, end, None)

    spans = (
        (unquote(span[1]), int(span[2]), int(span[3]))
        for brackets in _BRACKETS.findall(answer)
        for part in re.split("[,;]", brackets)
        if (span := _SPAN.fullmatch(part))
    )
    return [checked(*span) for span in dict.fromkeys(spans)]
