import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from tailrace.errors import InvalidInput
from tailrace.memory.files import Files
from tailrace.memory.html_text import html_to_markdown
from tailrace_schemas.retrieval import MAX_DOCUMENT_BYTES, DocumentSummary


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(*paths):
    files = Files(paths)
    return {document.id: document for document in files}, files


def write_pdf(path, pages, password=None):
    def table(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = table(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, content = writer.add_blank_page(200, 200), DecodedStreamObject()
        content.set_data(f"BT /F 12 Tf 10 100 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = table(Font=table(F=font))
        page.replace_contents(content)
    if password:
        writer.encrypt(password, algorithm="RC4-128")
    writer.write(path)


def test_a_tree_gives_what_git_would_keep_and_nothing_from_outside_it(folder):
    names = "a.MD b.py c.txt README sub/keep.txt sub/x.txt build/d.py .env node_modules/e.js f.png"
    write(folder / "src", dict.fromkeys(names.split(), "text"))
    write(folder, {"src/.gitignore": "build/\nkeep.txt\nx.*", "src/sub/.gitignore": "!keep.txt"})
    write(folder, {"private.txt": "secret"})
    (folder / "src/link.txt").symlink_to(folder / "private.txt")
    documents, files = read("src", "src/b.py")

    assert {name: document.format for name, document in documents.items()} == {
        "src/README": "text",
        "src/a.MD": "markdown",
        "src/b.py": "code",
        "src/c.txt": "text",
        "src/sub/keep.txt": "text",
    }
    assert (files.ignored, files.problems) == (1, [])


@pytest.mark.parametrize("saved", ["é\nb\n", "\ufeffé\r\nb\r\n", "e\u0301\rb\r"])
def test_line_ends_accents_and_a_byte_order_mark_make_no_difference(folder, saved):
    write(folder, {"a.txt": saved})
    assert read("a.txt")[0]["a.txt"].text == "é\nb\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café".encode("cp1252"), "not UTF-8, at byte 3"),
        ("a.md", "text".encode("utf-16-le"), "UTF-16"),
        ("a.py", b"x" * (MAX_DOCUMENT_BYTES + 1), "limit of 4 MiB"),
        ("a.pdf", b"<html>", "not a PDF"),
        ("a.html", b"&#" + b"9" * 5000 + b";", "not HTML"),
        ("a.html", b"<title>App</title><div id=app></div><script>go()</script>", "no text"),
        ("a.jsonl.gz", b"plain", "cannot be read"),
        ("a.jsonl", '{"id": "a", "text": "é"}'.encode("utf-16"), "line 1 is not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_with_its_cause(folder, name, content, cause):
    write(folder, {name: content, "good.txt": "text"})
    documents, files = read(".")
    [problem] = files.problems
    assert problem.startswith(f"{name}: ") and cause in problem
    assert list(documents) == ["good.txt"]


def test_an_empty_file_has_nothing_to_be_found_by(folder):
    write(folder, {"a.py": "\n", "b.py": "pass"})
    assert [document.title for document in read(".")[0].values()] == [None, "b.py"]


def test_jsonl_gives_a_document_a_line_and_names_each_bad_one(folder):
    good = [{"_id": 7, "text": "a\u2028b", "title": None, "year": 2024, "metadata": {"a": 1}}]
    lines = [json.dumps(each, ensure_ascii=False) for each in good * 2]
    lines += ["", "{oops", '{"id": "b"}', '{"id": "c", "text": "ok"}']
    write(folder, {"a.jsonl.gz": gzip.compress("\r\n".join(lines).encode())})
    documents, files = read("a.jsonl.gz")

    assert list(documents) == ["7", "c"]
    assert (documents["7"].text, documents["7"].metadata) == ("a\u2028b", {"year": 2024, "a": 1})
    repeated, broken, textless = files.problems
    assert repeated == "a.jsonl.gz, line 2: a.jsonl.gz, line 1 already has the id '7'."
    assert "line 4: is not one JSON object" in broken
    assert "line 5" in textless and "`text`" in textless


def test_a_pdf_keeps_its_pages_and_says_why_it_has_no_text(folder):
    write_pdf(folder / "a.pdf", ["First page", "", "Third page"])
    write_pdf(folder / "locked.pdf", ["Hidden"], password="secret")
    write_pdf(folder / "scan.pdf", [""])
    documents, files = read(".")

    assert documents["a.pdf"].text == "First page\f\fThird page"
    assert "password" in files.problems[0] and "OCR" in files.problems[1]


def test_html_keeps_what_a_reader_sees():
    page = """<html><head><title>Returns &amp; refunds</title><style>p {}</style></head><body>
        <nav><a>Home</a></nav><h1>Re<b>turns</b></h1><p>Within
        <b>30</b>&nbsp;days.<script>track()</script><ul><li><p>One<li>Two</ul>
        <table><tr><th>Zone<th>Days<tr><td>EU<td>14</table><pre>if a &lt; b:\n  go()</pre>"""
    assert html_to_markdown(page) == (
        "Returns & refunds",
        "# Returns\n\nWithin 30 days.\n\n- One\n- Two\n\nZone | Days\nEU | 14\n\n"
        "```\nif a < b:\n  go()\n```",
    )


MARKUP = ["<p>", "</p>", "<pre>", "</pre>", "<li>", "<h2>", "<td>", "<br>", "<![", "<!", "&#", ">"]


@given(st.lists(st.sampled_from(MARKUP) | st.text(max_size=3)).map("".join))
def test_no_markup_loses_the_text_before_it(markup):
    assert html_to_markdown(f"<p>Kept</p>{markup}")[1].startswith("Kept")


def test_only_what_has_surely_gone_from_under_the_paths_is_lost(folder):
    write(folder, {"docs/here.txt": "text", "docs/broken.txt": b"\xff"})
    _, files = read("docs")
    sources = ["docs/here.txt", "docs/broken.txt", "docs/a/gone.txt", "docs2/other.txt", None]
    stored = [DocumentSummary(source or "api", None, source, 1, None) for source in sources]

    assert [each.id for each in stored if files.has_lost(each)] == ["docs/a/gone.txt"]
    with pytest.raises(InvalidInput, match="no file or folder 'dcos'"):
        Files(["dcos"])
