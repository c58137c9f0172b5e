"""Putting others' words in Markdown so that they stay words."""

import re
import unicodedata

LONGEST_QUOTE = 8000
_LONGEST_TITLE = 200
_TICKS = re.compile(r"`+")
# Look-alikes, so that a title mentions nobody and, as a commit's subject, closes no issue.
_INERT = str.maketrans(
    {
        "@": "\N{FULLWIDTH COMMERCIAL AT}",
        "#": "\N{FULLWIDTH NUMBER SIGN}",
        "/": "\N{DIVISION SLASH}",
    }
)
_SHORTHAND = re.compile(r"(?i)(?<=gh)-(?=\d)")


def clipped(text: str, longest: int = LONGEST_QUOTE) -> str:
    """Both ends are kept: a command says last why it failed."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def quoted(text: str, longest: int = LONGEST_QUOTE) -> str:
    """A code block whose fence is longer than any in the text, so that nothing can close it."""
    shown = "".join(filter(_is_shown, clipped(text, longest))).strip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in _TICKS.findall(shown))])
    return f"{fence}text\n{shown}\n{fence}"


def headline(text: str) -> str:
    line = " ".join("".join(filter(_is_shown, text)).split())[:_LONGEST_TITLE]
    return _SHORTHAND.sub(" ", line.translate(_INERT))


def _is_shown(character: str) -> bool:
    """Not a control code, nor one that hides or reorders text."""
    return character in "\n\t" or unicodedata.category(character) not in ("Cc", "Cf", "Cs")
