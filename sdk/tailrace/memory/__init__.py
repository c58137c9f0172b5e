"""What is stored and found: documents and their hits, facts, episodes and terms."""

from tailrace.memory.citations import Citation, check_citations
from tailrace_schemas.remembering import Episode, Fact, Recollection, Term
from tailrace_schemas.retrieval import Document, Hit, Range

__all__ = [
    "Citation",
    "Document",
    "Episode",
    "Fact",
    "Hit",
    "Range",
    "Recollection",
    "Term",
    "check_citations",
]
