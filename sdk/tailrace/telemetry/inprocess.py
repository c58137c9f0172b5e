"""Tracing in library mode, where no gateway follows the journal and no service answers calls."""

import os
import time
from collections.abc import Awaitable, Callable
from inspect import iscoroutinefunction
from typing import Any, cast

from tailrace.config import Settings
from tailrace.driver import Host
from tailrace.ports import Tracer
from tailrace.telemetry import calls
from tailrace.telemetry.place import here
from tailrace.telemetry.story import Emit, Story
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact


def instrument(host: Host, settings: Settings, emit: Emit) -> None:
    host.tracer = _Narrator(settings, emit, host.tracer)
    host.guardrail = _spanned(host.guardrail, "guardrail")
    host.budget = _spanned(host.budget, "ledger")
    if host.memory is not None:
        host.memory = _spanned(host.memory, "memory")


class _Narrator:
    """For one run and its children."""

    def __init__(self, settings: Settings, emit: Emit, users: Tracer | None) -> None:
        self._models = settings.models
        self._emit = emit
        self._users = users
        self._stories: dict[str, Story] = {}

    def record(self, event: Event[Fact]) -> None:
        if event.run not in self._stories:
            self._stories[event.run] = Story(event, self._models, self._emit)
        self._stories[event.run].hear(event)
        if self._users is not None:
            self._users.record(event)


def _spanned[Port](port: Port, service: str) -> Port:
    return cast(Port, _Spanned(port, service))


class _Spanned:
    """A port's async methods each take one question, as they do on the bus."""

    def __init__(self, port: object, service: str) -> None:
        self._port = port
        self._service = service

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._port, name)
        return self._timed(name, found) if iscoroutinefunction(found) else found

    def _timed(self, name: str, ask: Callable[[Any], Awaitable[Any]]) -> Any:
        async def timed(question: object) -> object:
            began, answer = time.time_ns(), cast(object, None)
            try:
                return (answer := await ask(question))
            except BaseException as error:
                answer = error
                raise
            finally:
                if (place := here.get()) is not None and place.span:
                    ids = bytes.fromhex(place.trace_id), os.urandom(8), place.span
                    calls.record(self._service, name, ids, began, question, answer)

        return timed
