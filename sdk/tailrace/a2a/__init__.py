"""A2A peers as native tools. The A2A library is imported by the first call, not here."""

from tailrace.a2a.peer import A2aPeer

__all__ = ["A2aPeer"]
