"""`tailrace vocabulary`."""

from cyclopts import App
from rich.console import RenderableType
from rich.text import Text

from tailrace.errors import NotFound
from tailrace_cli.commands.arguments import read_text
from tailrace_cli.commands.shared import DEFAULTS, Common
from tailrace_cli.commands.terminal import table
from tailrace_schemas.remembering import Forgotten, Term, Terms

app = App(name="vocabulary", help="A tenant's preferred terms, with definitions and synonyms.")


@app.command(name="set", sort_key=1)
async def set_term(
    term: str, definition: str, /, *synonyms: str, common: Common = DEFAULTS
) -> None:
    """Add a term, or replace it.

    Args:
        term: The preferred wording.
        definition: What it means.
        synonyms: Other wordings by which it is found.
    """
    async with common.connect() as client:
        await client.vocabulary.define(Term(term, definition, synonyms))
        common.show(Terms(await client.vocabulary.look_up(term)), _terms)


@app.command(sort_key=2)
async def lookup(text: str, /, *, common: Common = DEFAULTS) -> None:
    """Show the terms that a text mentions, by name or by a synonym.

    Args:
        text: A word, or any text; `-` reads it from stdin.
    """
    async with common.connect() as client:
        common.show(Terms(await client.vocabulary.look_up(read_text(text))), _terms)


@app.command(name="list", sort_key=3)
async def list_terms(*, common: Common = DEFAULTS) -> None:
    """List all the terms."""
    async with common.connect() as client:
        common.show(Terms([term async for term in client.vocabulary.all()]), _terms)


@app.command(sort_key=4)
async def remove(term: str, /, *, common: Common = DEFAULTS) -> None:
    """Remove a term.

    Args:
        term: Its preferred wording.
    """
    async with common.connect() as client:
        if not await client.vocabulary.remove(term):
            raise NotFound(f"There is no term {term!r}.")
    common.show(Forgotten(1), lambda _: Text("Removed."))


def _terms(found: Terms) -> RenderableType:
    rows = [(term.term, ", ".join(term.synonyms), term.definition) for term in found.terms]
    return table(("Term", "Synonyms", "Definition"), rows, empty="No terms.")
