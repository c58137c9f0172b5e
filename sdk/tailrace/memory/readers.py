"""From a file to its documents. Parsing happens here, in the sender's process, not in a service."""

import gzip
import logging
import unicodedata
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from tailrace.memory.html_text import html_to_markdown
from tailrace_schemas.retrieval import MAX_DOCUMENT_BYTES, MAX_TITLE_CHARACTERS, Document

MAX_FILE_BYTES = 64 << 20
"""For a PDF or an HTML file, and for one line of JSONL."""

_TEXT = {".txt", ".text", ".rst", ".adoc", ".org", ".tex"}
_MARKDOWN = {".md", ".markdown", ".mdx"}
_HTML = {".html", ".htm", ".xhtml"}
_JSONL = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
_CODE_SUFFIXES = """
    c cc clj cpp cs css cxx dart erl ex exs go gradle graphql h hpp hs java jl js jsx kt lua m mjs
    ml php pl proto ps1 py pyi r rb rs scala scss sh sql svelte swift tf toml ts tsx vue yaml yml
    zig
"""
_CODE = {f".{suffix}" for suffix in _CODE_SUFFIXES.split()}
_KNOWN = _TEXT | _MARKDOWN | _HTML | _CODE | {".pdf"}
_KNOWN_NAMES = {"readme", "makefile", "dockerfile"}


class Unreadable(Exception):
    """The message names the cause."""


type Outcome = tuple[str, Document | Unreadable]
"""The file, or the line, and what came of it."""


def is_known(file: Path) -> bool:
    name = file.name.lower()
    return file.suffix.lower() in _KNOWN or name in _KNOWN_NAMES or name.endswith(_JSONL)


def read(file: Path, label: str) -> Iterator[Outcome]:
    """A file of no known kind is read as text."""
    try:
        if file.name.lower().endswith(_JSONL):
            yield from _records(file, label)
        else:
            content = _content(file)
            # With a title, even an empty file would be a hit.
            title = PurePosixPath(label).name if content["text"].strip() else None
            yield label, _document({"id": label, "title": title, **content}, label)
    except Unreadable as problem:
        yield label, problem
    except (OSError, EOFError, zlib.error) as error:
        yield label, Unreadable(f"cannot be read: {getattr(error, 'strerror', None) or error}.")


def _content(file: Path) -> dict[str, str]:
    suffix = file.suffix.lower()
    limit = MAX_FILE_BYTES if suffix in (".pdf", *_HTML) else MAX_DOCUMENT_BYTES
    if file.stat().st_size > limit:
        raise Unreadable(f"is larger than the limit of {limit >> 20} MiB.")
    if suffix == ".pdf":
        return {"text": _pdf_text(file)}
    # Offsets and chunks must not depend on which system saved the file.
    text = _decoded(file.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
    if suffix in _HTML:
        try:
            title, text = html_to_markdown(text)
        except ValueError as error:
            raise Unreadable(f"is not HTML that can be read: {error}.") from None
        if not text.strip():
            raise Unreadable("is HTML with no text. If scripts draw it, save the rendered page.")
        named = {"title": title[:MAX_TITLE_CHARACTERS]} if title else {}
        return {"text": text, "format": "markdown", **named}
    form = "markdown" if suffix in _MARKDOWN else "code" if suffix in _CODE else "text"
    return {"text": text, "format": form}


def _decoded(content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Unreadable(f"is not UTF-8, at byte {error.start}. Save it as UTF-8.") from None
    if "\0" in text:
        raise Unreadable("has NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    return text


def _pdf_text(file: Path) -> str:
    """Pages are separated by form feeds."""
    from pypdf import PdfReader
    from pypdf.errors import FileNotDecryptedError

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # It warns of every flaw that it repairs.
    pages: list[str] = []
    size = 0
    try:
        for page in PdfReader(file).pages:
            pages.append(page.extract_text().replace("\f", "\n").strip())
            if (size := size + len(pages[-1])) > MAX_DOCUMENT_BYTES:
                break  # It will be refused for its size.
    except FileNotDecryptedError:
        raise Unreadable("is a PDF with a password. Save a copy that has none.") from None
    except Exception as error:  # A damaged file can make the parser raise anything.
        raise Unreadable(f"is not a PDF that can be read: {str(error)[:200]}.") from None
    if not any(pages):
        raise Unreadable("is a PDF with no text. If it is a scan, run it through OCR first.")
    return "\f".join(pages).encode(errors="replace").decode()


def _records(file: Path, label: str) -> Iterator[Outcome]:
    with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
        for number, raw in enumerate(iter(partial(stream.readline, MAX_FILE_BYTES), b""), 1):
            where = f"{label}, line {number}"
            if len(raw) == MAX_FILE_BYTES:
                raise Unreadable(f"line {number} passes the limit of {MAX_FILE_BYTES >> 20} MiB.")
            try:
                line = _decoded(raw).strip()
            except Unreadable as problem:
                raise Unreadable(f"line {number} {problem}") from None  # So are the rest, probably.
            if line:
                try:
                    yield where, _document(_fields(line), label)
                except Unreadable as problem:
                    yield where, problem


def _fields(line: str) -> dict[str, Any]:
    """Keys that a document does not have become its metadata."""
    try:
        record = msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise Unreadable(f"is not one JSON object: {error}.") from None
    if "id" not in record and "_id" in record:
        record["id"] = record.pop("_id")
    given = {key: record.pop(key, None) for key in ("id", "text", "title", "format", "metadata")}
    fields = {key: value for key, value in given.items() if value is not None}
    if type(fields.get("id")) is int:
        fields["id"] = str(fields["id"])
    if isinstance(fields.setdefault("metadata", {}), dict):
        fields["metadata"] = record | fields["metadata"]
    return fields


def _document(fields: dict[str, Any], source: str) -> Document:
    for key in ("title", "text"):
        if isinstance(fields.get(key), str):
            fields[key] = unicodedata.normalize("NFC", fields[key])
    try:
        document = msgspec.convert(fields | {"source": source}, Document)
    except msgspec.ValidationError as error:
        raise Unreadable(f"is not a document: {error}.") from None
    if flaw := document.flaw():
        raise Unreadable(f"{flaw}.")
    return document
