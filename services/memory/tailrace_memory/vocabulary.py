"""A tenant's preferred terms, and finding those that a text mentions."""

import re
import unicodedata
from collections.abc import Sequence

from tailrace.errors import InvalidInput
from tailrace.postgres import Connection, Pool, rows_in
from tailrace_schemas import names
from tailrace_schemas.remembering import Page, Term, Terms

_MOST_FOUND = 100

# Where spaces do not mark off words, each character counts as one. `C++` is not `C`.
_WORD = re.compile(
    r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+[+#]*"
)
_PLURAL = re.compile(r"(?:(?<=[a-z]{2}ss)|(?<=[a-z]x)|(?<=[a-z][cs]h))es$|(?<=\w{2}[^s])s$")

_PUT = """
    INSERT INTO vocabulary VALUES ($1, $2, $3, $4, $5, $6)
    ON CONFLICT (tenant, key) DO UPDATE SET (term, definition, synonyms, first_words)
        = (excluded.term, excluded.definition, excluded.synonyms, excluded.first_words)
"""
_TERMS = "SELECT term, definition, synonyms, key FROM vocabulary WHERE tenant = $1"


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _singular(text: str) -> list[str]:
    return [_PLURAL.sub("", re.sub("ies$", "y", word)) for word in _words(text)]


def _key(term: str) -> str:
    return " ".join(_words(term))[:512]


def _indexed(tenant: str, words: Sequence[str]) -> list[str]:
    return list({names.digest(tenant, word) for word in words})


async def change(db: Connection, tenant: str, terms: Sequence[Term], remove: Sequence[str]) -> int:
    """Return how many were removed."""
    rows = []
    for term in terms:
        forms = [_singular(form) for form in (term.term, *term.synonyms)]
        if not all(forms):
            raise InvalidInput(f"The term {term.term!r}, or a synonym, has no letter or digit.")
        first_words = _indexed(tenant, [words[0] for words in forms])
        rows.append(
            (tenant, _key(term.term), term.term, term.definition, term.synonyms, first_words)
        )
    query = "DELETE FROM vocabulary WHERE tenant = $1 AND key = ANY ($2) RETURNING 1"
    removed = await db.fetch(query, tenant, list(map(_key, remove)))
    await db.executemany(_PUT, rows)
    return len(removed)


async def mentioned(pool: Pool, tenant: str, text: str) -> Terms:
    """In the order of their first mention."""
    words = _singular(text)
    said = f" {' '.join(words)} "
    found = []
    for term, definition, synonyms, _ in await pool.fetch(
        f"{_TERMS} AND first_words && $2", tenant, _indexed(tenant, words)
    ):
        places = [said.find(f" {' '.join(_singular(form))} ") for form in (term, *synonyms)]
        if max(places) >= 0:
            first = min(place for place in places if place >= 0)
            found.append((first, term, definition, tuple(synonyms)))
    return Terms([Term(*each[1:]) for each in sorted(found)[:_MOST_FOUND]])


async def page(pool: Pool, tenant: str, wanted: Page) -> Terms:
    rows = await pool.fetch(
        f"{_TERMS} AND key > $2 ORDER BY key LIMIT $3",
        tenant,
        _key(wanted.after or ""),
        wanted.limit + 1,
    )
    terms = [Term(row[0], row[1], tuple(row[2])) for row in rows[: wanted.limit]]
    return Terms(terms, terms[-1].term if len(rows) > wanted.limit else None)


async def erase(pool: Pool, tenant: str) -> int:
    return rows_in(await pool.execute("DELETE FROM vocabulary WHERE tenant = $1", tenant))
