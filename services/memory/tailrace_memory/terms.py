"""The terms of a text, for keyword search. Changing these needs a migration of `chunks.terms`."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from zlib import crc32

from py_rust_stemmers import SnowballStemmer  # type: ignore[import-untyped]

_STOP_LIST = """
    a an and are as at be but by for if in into is it no not of on or s such that the their then
    there these they this to was will with how what when where which who why do does did
"""
_STOP_WORDS = frozenset(_STOP_LIST.split())

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where spaces do not mark off words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Python's \w leaves out the vowel signs of Indic scripts.
_INDIC = "\u0900-\u0963\u0966-\u0dff"
_TOKEN = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W{_UNSPACED}]|[{_INDIC}]){{1,64}})")
_ACCENTS = re.compile("[\u00ad\u0300-\u036f\u0591-\u05bd\u064b-\u065f]")
_JOINS = re.compile(r"_+|(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})")

_stem = SnowballStemmer("english").stem_word


def terms_of(text: str) -> list[int]:
    """A 32-bit hash for each occurrence."""
    return [crc32(word.encode()) for word in words_of(text)]


def words_of(text: str) -> Iterator[str]:
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
    for unspaced, token in _TOKEN.findall(text):
        if token:
            yield from _forms(token)
        else:
            yield from unspaced
            yield from (unspaced[at : at + 2] for at in range(len(unspaced) - 1))


@lru_cache(maxsize=1 << 16)
def _forms(token: str) -> tuple[str, ...]:
    """`parseHeader` and `parse_header` are each found whole, by the other, and by their parts."""
    parts = [part.casefold() for part in _JOINS.split(token) if part]
    if len(parts) > 1:
        parts.append("".join(parts))
    return tuple(_stem(part) for part in parts if part not in _STOP_WORDS)
