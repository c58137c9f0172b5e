"""How the fake providers count tokens, cache prompts and bill."""

import json
from dataclasses import dataclass
from hashlib import sha256
from io import BytesIO

PRICE = {"input": "3.00", "output": "15.00"}
CACHE_PRICE = {"cache_read": "0.30", "cache_write": "3.75"}
BYTES_PER_TOKEN = 4
LEAST_CACHED = 1024

_PER_MESSAGE = 8
_PAGE_PIXELS = (1275, 1650)


@dataclass
class Bill:
    calls: int = 0
    input_tokens: int = 0
    """Cached ones included."""
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def nanos(self):
        """Nanodollars, at PRICE and CACHE_PRICE."""
        cached = self.cache_read_tokens * 300 + self.cache_write_tokens * 3_750
        uncached = self.input_tokens - self.cache_read_tokens - self.cache_write_tokens
        return uncached * 3_000 + cached + self.output_tokens * 15_000


@dataclass
class Medium:
    media_type: str
    data: bytes
    size: tuple[int, int] | None = None
    """An image's."""
    pages: list[str] | None = None
    """The text of a PDF's."""

    @classmethod
    def of(cls, media_type, data):
        from PIL import Image
        from pypdf import PdfReader

        if media_type == "application/pdf":
            pages = [page.extract_text() for page in PdfReader(BytesIO(data)).pages]
            return cls(media_type, data, pages=pages)
        with Image.open(BytesIO(data), formats=("PNG", "JPEG", "WEBP")) as image:
            if image.get_format_mimetype() != media_type:
                raise ValueError("The image does not match its media type.")
            return cls(media_type, data, size=image.size)

    def tokens(self, image_tokens):
        if self.size:
            return image_tokens(*self.size)
        return sum(image_tokens(*_PAGE_PIXELS) + _tokens(page) for page in self.pages)


def count_prefixes(conversation, image_tokens):
    """A digest and a count of tokens for the fixed part of a prompt, and after each message."""
    fixed = [conversation.definitions, conversation.output_schema]
    text = json.dumps(fixed, ensure_ascii=False, separators=(",", ":")) + conversation.instructions
    digest, total = sha256(text.encode()), _tokens(text)
    prefixes = [(digest.digest(), total)]
    for said in conversation.messages:
        text = said.text + "".join(f"{each.tool}{each.arguments}" for each in said.calls)
        digest.update(b"".join([text.encode(), *(medium.data for medium in said.media)]))
        total += _tokens(text) + sum(medium.tokens(image_tokens) for medium in said.media)
        prefixes.append((digest.digest(), total))
    return prefixes


def _tokens(text):
    return _PER_MESSAGE + len(text.encode()) // BYTES_PER_TOKEN


class PromptCache:
    def __init__(self):
        self._kept = set()

    def use(self, scope, prefixes, marks=None):
        """The tokens read and written. `marks` are the prefixes to keep; all of them if None."""
        marked = prefixes if marks is None else [prefixes[mark] for mark in marks]
        marked = [(digest, tokens) for digest, tokens in marked if tokens >= LEAST_CACHED]
        reach = max((tokens for _, tokens in marked), default=0)
        hits = [n for digest, n in prefixes if n <= reach and (scope, digest) in self._kept]
        self._kept |= {(scope, digest) for digest, _ in marked}
        read = max(hits, default=0)
        return read, reach - read
