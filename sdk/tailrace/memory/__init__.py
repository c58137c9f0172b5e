"""Retrieval: documents to store, hits that cite them, and a check of an answer's citations."""

from tailrace.memory.citations import Citation, check_citations
from tailrace_schemas.memory import Document, Hit, Range

__all__ = ["Citation", "Document", "Hit", "Range", "check_citations"]
