"""The scanners. Each is built on first use, and lists its most specific rules first."""

from functools import cache

from tailrace.guards import cards, credentials, tokens
from tailrace.guards.horizon import Horizon, of_rules
from tailrace.guards.scanner import Scanner

PATTERN_KINDS = frozenset({"email", "phone", "iban", "ssn", "ip"})


@cache
def default_scanner() -> Scanner:
    """Secrets and card numbers."""
    return Scanner((*tokens.RULES, *credentials.RULES, *cards.RULES))


@cache
def secret_kinds() -> frozenset[str]:
    """What the built-in guard redacts under every policy. No policy's rule has such a kind."""
    return frozenset(rule.kind for rule in default_scanner().rules)


@cache
def default_horizon() -> Horizon:
    return of_rules(default_scanner().rules)


@cache
def personal_scanner() -> Scanner:
    """The PATTERN_KINDS."""
    from tailrace.guards import identifiers, phones  # Many processes never need their libraries.

    return Scanner((*identifiers.RULES, *phones.RULES))
