"""`tailrace collection`."""

import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import App, Parameter
from rich.console import Group, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from tailrace.errors import InvalidInput
from tailrace.memory.collection import Ingested, OnProgress
from tailrace_cli.commands.arguments import parse_json, read_text
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import age, count, err, one_line, plain, table
from tailrace_schemas.retrieval import Condition, Hit, Hits, Mode, Removed

app = App(name="collection", help="Documents for retrieval: ingest, search, list and remove them.")

_PROBLEMS_SHOWN = 20
_LOG_SECONDS = 5
_DOING = {"storing": "Storing documents", "embedding": "Embedding chunks"}


@app.command(sort_key=1)
async def ingest(
    name: str, path: Path, /, *paths: Path, keep: Flag = False, common: Common = DEFAULTS
) -> None:
    """Bring a collection up to date with files and folders. Run it again to resume or refresh.

    Args:
        name: The collection, which is made if need be.
        path: A text, Markdown, HTML, PDF, JSONL or source file, or a folder of them.
        paths: More of the same.
        keep: Keep the documents of files that have been deleted from these folders.
    """
    async with common.connect() as client:
        client.retry_for = 30  # A long ingest sits out a restart.
        with _progress() as on_progress:
            collection = client.collection(name)
            done = await collection.ingest(path, *paths, keep=keep, on_progress=on_progress)
    common.show(done, _summary)
    if done.problems:
        if not common.json:
            for problem in done.problems[:_PROBLEMS_SHOWN]:
                err.print(one_line(f"error: {problem}"), soft_wrap=True)
            if (more := len(done.problems) - _PROBLEMS_SHOWN) > 0:
                err.print(f"And {more:,} more, which --json lists.")
        sys.exit(1)


@app.command(sort_key=2)
async def search(
    name: str,
    query: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    k: Annotated[int, Parameter(name=["-k", "--k"])] = 10,
    where: str | None = None,
    mode: Mode = "hybrid",
    rerank: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Find the passages that best answer a query.

    Args:
        name: The collection.
        query: The text to look for; `-` reads it from stdin.
        k: How many hits.
        where: Conditions on metadata, as JSON, such as {"team": "billing", "year": {"gte": 2024}}.
        mode: Search by keywords, by vectors, or by both.
        rerank: Reorder the best with a cross-encoder, which is slower.
    """
    expected = '--where takes a JSON object, such as {"team": "billing"}'
    try:
        conditions = msgspec.convert(parse_json(where or "{}", expected), dict[str, Condition])
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{expected} ({error}).") from None
    async with common.connect() as client:
        hits = await client.collection(name).search(
            read_text(query), k, where=conditions, mode=mode, rerank=rerank
        )
    common.show(Hits(hits), lambda _: Group(*map(_passage, hits)) if hits else Text("No hits."))


@app.command(name="list", sort_key=3)
async def list_contents(name: str | None = None, /, *, common: Common = DEFAULTS) -> None:
    """List the collections, or the documents of one.

    Args:
        name: The collection whose documents to list.
    """
    headings: tuple[str, ...]
    async with common.connect() as client:
        if name is None:
            collections = await client.collections()
            answer: object = {"collections": collections}
            headings, empty = ("Name", "Documents", "Chunks", "To embed"), "No collections."
            rows = [
                (c.name, f"{c.documents:,}", f"{c.chunks:,}", f"{c.unembedded:,}")
                for c in collections
            ]
        else:
            documents = [document async for document in client.collection(name).documents()]
            answer = {"documents": documents}
            headings, empty = ("Id", "Characters", "Age", "Title"), "No documents."
            rows = [
                (d.id, f"{d.characters:,}", age(d.updated_at), d.title or "") for d in documents
            ]
    common.show(answer, lambda _: table(headings, rows, empty=empty))


@app.command(sort_key=4)
async def show(name: str, id: str, /, *, common: Common = DEFAULTS) -> None:
    """Print a document's stored text, in which hits' offsets count.

    Args:
        name: The collection.
        id: The document.
    """
    async with common.connect() as client:
        document = await client.collection(name).get(id)
    common.show(document, lambda _: plain(document.text))


@app.command(sort_key=5)
async def remove(name: str, id: str, /, *ids: str, common: Common = DEFAULTS) -> None:
    """Remove documents.

    Args:
        name: The collection.
        id: A document.
        ids: More documents.
    """
    async with common.connect() as client:
        removed = await client.collection(name).remove(id, *ids)
    common.show(Removed(removed), lambda _: f"Removed {count(removed, 'document')}.")


@app.command(sort_key=6)
async def drop(name: str, /, *, common: Common = DEFAULTS) -> None:
    """Delete a collection and all that is in it.

    Args:
        name: The collection.
    """
    async with common.connect() as client:
        removed = await client.collection(name).drop()
    common.show(Removed(removed), lambda _: f"Dropped {name}, with {count(removed, 'document')}.")


@contextmanager
def _progress() -> Iterator[OnProgress]:
    """On stderr: a bar on a terminal, and elsewhere a line every few seconds."""
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
    task = bar.add_task(_DOING["storing"], total=None)
    to_embed, logged_at = None, time.monotonic()

    def on_progress(stage: str, number: int) -> None:
        nonlocal to_embed, logged_at
        if stage == "embedding" and to_embed is None:
            to_embed = number
            bar.reset(task, total=to_embed, description=_DOING[stage])
        done = number if to_embed is None else to_embed - number
        bar.update(task, completed=done)
        if not err.is_terminal and time.monotonic() - logged_at >= _LOG_SECONDS:
            logged_at = time.monotonic()
            err.print(f"{_DOING[stage]}: {done:,}" + (f" of {to_embed:,}" if to_embed else ""))

    with bar:
        yield on_progress


def _summary(done: Ingested) -> str:
    lines = [
        f"{done.added:,} added, {done.replaced:,} replaced, {done.unchanged:,} unchanged, "
        f"{done.removed:,} removed."
    ]
    if done.redacted:
        lines.append(f"Secrets were redacted in {count(done.redacted, 'document')}.")
    if done.ignored:
        lines.append(f"Ignored {count(done.ignored, 'file')} of no known kind.")
    return "\n".join(lines)


def _passage(hit: Hit) -> RenderableType:
    about = " > ".join(filter(None, (hit.title, hit.section)))
    heading = Text("  ").join(
        [Text(f"{hit.score:.2f}", "dim"), one_line(hit.citation, "bold"), one_line(about)]
    )
    return Group(heading, plain(textwrap.indent(hit.text, "      ") + "\n"))
