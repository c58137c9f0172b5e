"""Keeping replayed code from the world: where it reaches out, the record answers instead."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, cast

from tailrace.context import ToolContext
from tailrace.watchdog import Act, watching

_ON_THE_RECORD = {"tenant", "user", "run_id", "context", "session", "project", "idempotency_key"}

_is_sealed = ContextVar("is_sealed", default=False)


class Outside(BaseException):
    """The step cannot go on without the world. No `except Exception` of the agent's hides it."""


def outside(*_: object) -> NoReturn:
    raise Outside


@contextmanager
def sealed() -> Iterator[None]:
    """For this task and all that it starts. The rest of the process is left alone."""

    def stop(act: Act, target: str) -> None:
        if _is_sealed.get():
            raise Outside

    def is_news(_: logging.LogRecord) -> bool:
        return not _is_sealed.get()  # The run logged its warnings when it happened.

    log, token = logging.getLogger("tailrace"), _is_sealed.set(True)
    log.addFilter(is_news)
    try:
        with watching(stop):
            yield
    finally:
        log.removeFilter(is_news)
        _is_sealed.reset(token)


class _SealedContext:
    def __init__(self, context: ToolContext[Any]) -> None:
        vars(self).update({name: getattr(context, name) for name in _ON_THE_RECORD})

    __getattr__ = outside


def sealed_context(context: ToolContext[Any]) -> ToolContext[Any]:
    """With no deps, secrets, memory, egress or deadline."""
    return cast("ToolContext[Any]", _SealedContext(context))
