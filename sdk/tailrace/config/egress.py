"""The `[egress]` section, and a tenant's own lists."""

from typing import Annotated

from pydantic import AfterValidator, Field

from tailrace.config.base import (
    Count,
    Seconds,
    Section,
)
from tailrace.egress_rules import rule_from


def _egress_rule(text: str) -> str:
    rule_from(text)
    return text


EgressRule = Annotated[str, AfterValidator(_egress_rule)]


class EgressLists(Section):
    allow: tuple[EgressRule, ...] = ()
    """May be reached although they are not public."""
    deny: tuple[EgressRule, ...] = ()
    only: tuple[EgressRule, ...] | None = None
    """If given, nothing else may be reached."""


class EgressConfig(EgressLists):
    max_response_bytes: Count = 8 << 20
    """After decompression."""
    max_redirects: Annotated[int, Field(ge=0, le=20)] = 5
    timeout: Seconds = 30
    """For a whole fetch, with its redirects."""
