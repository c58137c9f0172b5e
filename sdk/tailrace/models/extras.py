"""Libraries that only some configurations need."""

from collections.abc import Iterator
from contextlib import contextmanager

from tailrace.errors import ConfigError


@contextmanager
def needs_extra(extra: str, who: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"{who} needs the `{extra}` extra ({error}). Install 'tailrace[{extra}]'."
        ) from error
