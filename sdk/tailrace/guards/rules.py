"""The rules that are on by default, the most specific first."""

from functools import cache

from tailrace.guards import cards, credentials, tokens
from tailrace.guards.scanner import Scanner


@cache
def default_scanner() -> Scanner:
    return Scanner((*tokens.RULES, *credentials.RULES, *cards.RULES))
