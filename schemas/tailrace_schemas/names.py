"""The shapes of names and ids. Only these are ever placed in a subject or a stream name."""

import re
from hashlib import blake2b

TENANT = re.compile(r"[a-z0-9][a-z0-9_-]{0,47}")
POOL = TENANT
AGENT = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
CONSUMER = AGENT
TOOL = re.compile(r"[A-Za-z0-9_-]{1,64}")
RUN = re.compile(r"run_[0-9a-f]{32}")

NO_AGENT = "_"
"""Stands for the agent of a task that named no valid one."""


def digest(*parts: str) -> str:
    """Hash a tuple of strings. Lengths are included, so ("ab", "c") differs from ("a", "bc")."""
    joined = "".join(f"{len(part)}:{part}" for part in parts)
    return blake2b(joined.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def person(tenant: str, user: str) -> str:
    """Stands for a user where an erasure must find something that should not hold the name."""
    return digest("person", tenant, user)


def run_id(*origin: str) -> str:
    """The id of the run with this origin, so that a repeated task finds its first run."""
    return f"run_{digest(*origin)}"
