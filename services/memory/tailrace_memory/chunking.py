"""Cutting a text into chunks along its own structure, in linear time."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tailrace_schemas.retrieval import Format

MAX_CHARACTERS = 2000
"""About 500 tokens of English, which is what small embedding models read."""

_MIN_CHARACTERS = 80
_MAX_HEADING = 120
_MIN_REMARK = 20
_MAX_REMARKS = 16

# Each pattern ends where a chunk may begin. The first that matches near the right place is used.
_LINE, _WORD = re.compile(r"\n"), re.compile(r"\s(?=\S)")
_PARAGRAPH = re.compile(r"\n[ \t\r]*+\n")
_SENTENCE = re.compile(r"[.!?][\"')\]\u201d\u2019]?\s|[\u3002\uff01\uff1f]")
_END_OF_REMARK = re.compile(rf"{_SENTENCE.pattern}|\n")
_PROSE = (_PARAGRAPH, _SENTENCE, _LINE, _WORD)
_BOUNDARIES: dict[Format, Sequence[re.Pattern[str]]] = {
    "text": _PROSE,
    "markdown": (_PARAGRAPH, re.compile(r"\n(?=[-*+|] |[0-9]{1,3}\. )"), *_PROSE[1:]),
    # A blank line before the least indented code: a definition, else a method, else a step.
    "code": (
        *(re.compile(rf"\n[ \t\r]*+\n(?={indent}[^\s)\]}}])") for indent in ("", r"(?: {1,4}|\t)")),
        _PARAGRAPH,
        _LINE,
        _WORD,
    ),
}

_EACH_LINE = re.compile(r"[^\n]*+\n?")
_FENCE = re.compile(r" {0,3}(`{3,}+(?!.*`)|~{3,}+)")
_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]")
_UNDERLINE = re.compile(r" {0,3}(=++|-++)\s*+")


class Chunk(NamedTuple):
    start: int
    end: int
    section: str


def chunks_of(text: str, form: Format) -> list[Chunk]:
    """In order and without overlap. Only white space is left out."""
    fences: list[int] = []
    if form == "markdown":
        sections = _joined(text, _headed_sections(text, fences))
    else:
        sections = _pages(text) if form == "text" else iter([Chunk(0, len(text), "")])
    pieces = (
        _trimmed(text, start, end, section.section)
        for section in sections
        for start, end in _cut(text, section, _BOUNDARIES[form], fences)
    )
    return [piece for piece in pieces if piece.start < piece.end]


def remarks_of(text: str) -> list[Chunk]:
    """Its sentences, with neighbours joined as far as keeps them few and not too short."""
    least, cuts = max(_MIN_REMARK, math.ceil(len(text) / _MAX_REMARKS)), [0]
    for found in _END_OF_REMARK.finditer(text):
        if found.end() - cuts[-1] >= least and len(text) - found.end() >= _MIN_REMARK:
            cuts.append(found.end())
    pieces = (_trimmed(text, start, end, "") for start, end in pairwise([*cuts, len(text)]))
    return [piece for piece in pieces if 0 < piece.end - piece.start <= MAX_CHARACTERS]


def with_context(title: str | None, section: str, text: str) -> str:
    """A chunk as it is indexed: alone, it may not say what it is about."""
    return "\n".join(filter(None, (title, section, text)))


def _pages(text: str) -> Iterator[Chunk]:
    pages, start = text.split("\f"), 0
    sections = []
    for number, page in enumerate(pages, 1):
        sections.append((start, f"page {number}" if len(pages) > 1 else "", bool(page.strip())))
        start += len(page) + 1
    return _joined(text, sections)


def _headed_sections(text: str, fences: list[int]) -> list[tuple[int, str, bool]]:
    """Where each begins, its headings, and whether it has a body. Notes where fences turn."""
    sections = [(0, "", False)]
    headings: dict[int, str] = {}
    fence, paragraph_lines, previous = "", 0, (0, "")

    def begin(start: int, level: int, heading: str) -> None:
        nonlocal headings
        headings = {above: name for above, name in headings.items() if above < level}
        headings[level] = heading.strip().rstrip("#").strip()[:_MAX_HEADING]
        sections.append((start, " > ".join(filter(None, headings.values())), False))

    for found in _EACH_LINE.finditer(text):
        start, line = found.start(), found[0]
        marks = _FENCE.match(line)
        lines_before, paragraph_lines = paragraph_lines, 0
        if fence:
            if marks and marks[1].startswith(fence) and not line[marks.end() :].strip():
                fence = ""
                fences.append(found.end() - 1)
        elif heading := _HEADING.match(line):
            begin(start, len(heading[1]), line[heading.end() :])
        elif lines_before == 1 and (underline := _UNDERLINE.fullmatch(line)):
            begin(previous[0], 1 if "=" in underline[1] else 2, previous[1])
        elif line.strip():
            sections[-1] = (*sections[-1][:2], True)
            if marks:
                fence = marks[1]
                fences.append(start + 1)
            else:
                paragraph_lines, previous = lines_before + 1, (start, line)
    return sections


def _joined(text: str, sections: list[tuple[int, str, bool]]) -> Iterator[Chunk]:
    """A bare heading, or a scrap, goes with what follows it."""
    start, label = 0, None
    ends = [following[0] for following in sections[1:]] + [len(text)]
    for (_, name, has_body), end in zip(sections, ends, strict=True):
        if label is None and has_body:
            label = name
        if end == len(text) or (label is not None and end - start >= _MIN_CHARACTERS):
            yield Chunk(start, end, name if label is None else label)
            start, label = end, None


def _cut(
    text: str, section: Chunk, boundaries: Sequence[re.Pattern[str]], fences: list[int]
) -> Iterator[tuple[int, int]]:
    """Pieces of about equal size, so that none is a stump with too little to match."""
    start, end, _ = section
    while (left := end - start) > MAX_CHARACTERS:
        size = left // math.ceil(left / MAX_CHARACTERS)
        first, last = start + size // 2, min(start + MAX_CHARACTERS, end - size // 4)
        cut = start + size
        for boundary in boundaries:
            if places := [found.end() for found in boundary.finditer(text, first, last)]:
                outside = [place for place in places if bisect_right(fences, place) % 2 == 0]
                cut = min(outside or places, key=lambda place: abs(place - start - size))
                break
        yield start, cut
        start = cut
    yield start, end


def _trimmed(text: str, start: int, end: int, section: str) -> Chunk:
    piece = text[start:end]
    blank = len(piece) - len(piece.lstrip())
    # The first line's indentation stays, since in code it means something.
    indent_from = max(piece.rfind("\n", 0, blank), piece.rfind("\f", 0, blank)) + 1
    return Chunk(start + indent_from, start + len(piece.rstrip()), section)
