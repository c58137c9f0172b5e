"""The text of a web page, with its headings, lists and code marked as Markdown marks them."""

import re
from html.parser import HTMLParser

_UNSEEN = {"script", "style", "template", "noscript", "svg", "nav", "iframe", "title"}
_HEADINGS = {f"h{level}": "#" * level + " " for level in range(1, 7)}
_LINES = {"br", "li", "tr", "dt", "dd", "option"}
_BLOCK_NAMES = """
    address article aside blockquote caption details div dl fieldset figcaption figure footer form
    header hr main ol p pre section summary table ul
"""
_BLOCKS = {*_BLOCK_NAMES.split(), *_HEADINGS}
_SPACE = re.compile(r"\s+")


def html_to_markdown(html: str) -> tuple[str, str]:
    """The page's title and its text."""
    page = _Page()
    # As browsers do, read `<![` as a comment: Python's parser raises on most such sections.
    page.feed(html.replace("<![", "<! ["))
    page.close()
    return " ".join("".join(page.title).split()), "".join(page.parts)


class _Page(HTMLParser):
    """What separates two pieces of text is owed until the second comes, so none is left over."""

    def __init__(self) -> None:
        super().__init__()
        self.title: list[str] = []
        self.parts: list[str] = []
        self._unseen: list[str] = []
        self._verbatim: list[str] | None = None
        self._breaks = 0
        self._gap = ""
        self._marker = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _UNSEEN:
            self._unseen.append(tag)
        elif self._unseen:
            return
        elif self._verbatim is not None:
            self._verbatim += "\n" * (tag == "br")
        else:
            self._separate(tag)
            if tag == "pre":
                self._verbatim = []
            elif tag in ("td", "th"):
                self._gap = " | "
            elif tag == "li" or tag in _HEADINGS:
                self._marker = _HEADINGS.get(tag, "- ")
            elif tag == "img":
                self.handle_data(f" {dict(attrs).get('alt') or ''} ")

    def handle_endtag(self, tag: str) -> None:
        if self._unseen:
            if tag == self._unseen[-1]:
                self._unseen.pop()
        elif self._verbatim is None or tag == "pre":
            self._end_verbatim()
            self._separate(tag)
            if tag == "li" or tag in _HEADINGS:
                self._marker = ""

    def handle_data(self, data: str) -> None:
        if self._unseen:
            if self._unseen == ["title"]:
                self.title.append(data)
        elif self._verbatim is not None:
            self._verbatim.append(data)
        else:
            spaced = _SPACE.sub(" ", data)
            if spaced.startswith(" "):
                self._gap = self._gap or " "
            if words := spaced.strip():
                self._write(words)
                self._gap = " " * spaced.endswith(" ")

    def close(self) -> None:
        super().close()
        self._end_verbatim()

    def _end_verbatim(self) -> None:
        if code := "".join(self._verbatim or ()).strip("\n"):
            self._write(f"```\n{code}\n```")
        self._verbatim = None

    def _separate(self, tag: str) -> None:
        self._breaks = max(self._breaks, 2 if tag in _BLOCKS else tag in _LINES)

    def _write(self, text: str) -> None:
        if self.parts:
            self.parts.append("\n" * self._breaks or self._gap)
        self.parts.append(self._marker + text)
        self._breaks, self._gap, self._marker = 0, "", ""
