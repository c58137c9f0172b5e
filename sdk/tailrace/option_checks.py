"""Checks of the options that a user's code gives to the kit."""

from collections.abc import Sequence

from tailrace.errors import ConfigError


def is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= 1e8


def is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def scope_list(given: Sequence[str], owner: str) -> tuple[str, ...]:
    if isinstance(given, str) or not all(isinstance(scope, str) and scope for scope in given):
        raise ConfigError(f'{owner}: scopes is a list of names, like ["orders:refund"].')
    return tuple(given)
