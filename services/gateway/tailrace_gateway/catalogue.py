"""The agents that each tenant may use, as their pools registered them."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn

import jsonschema_rs

from tailrace.bus import Bus
from tailrace.bus.control import agents_of
from tailrace.errors import InvalidInput, NotFound, RequestError
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.conversation import JsonSchema
from tailrace_schemas.errors import ErrorCode

# Pydantic names these formats but takes more than their RFCs do (a time without a zone, say).
# The runner's own validation judges them.
_LEFT_TO_THE_RUNNER = dict.fromkeys(
    ["date-time", "time", "duration", "uri", "email", "regex"], lambda _: True
)


@dataclass
class Registered:
    pool: str
    spec: AgentSpec

    @cached_property
    def _published(self) -> jsonschema_rs.Validator | None:
        return _validator(self.spec.input_schema)

    @cached_property
    def _lenient(self) -> jsonschema_rs.Validator | None:
        schema = self.spec.lenient_input_schema
        return self._published if schema is None else _validator(schema)

    def require_fit(self, value: Any) -> None:
        if self._lenient is None or self._lenient.is_valid(value):
            return
        # "is not of type integer" says more than "is none of the forms that an integer may take".
        plainer = dict(_problems(self._published, value, 64)) if self._published else {}
        problems = (
            f"{place}: {plainer.get(place, problem) if 'anyOf' in problem else problem}"
            for place, problem in _problems(self._lenient, value, 8)
        )
        raise InvalidInput(f"The input does not fit agent {self.spec.name}: {'; '.join(problems)}")


def _fetch_nothing(uri: str) -> NoReturn:
    raise LookupError("A pool's schema may not send the gateway to a URL or a file.")


def _validator(schema: JsonSchema | None) -> jsonschema_rs.Validator | None:
    try:
        return jsonschema_rs.Draft202012Validator(
            {"type": "string"} if schema is None else schema,
            formats=_LEFT_TO_THE_RUNNER,
            validate_formats=True,
            retriever=_fetch_nothing,
            mask="the value",  # It has not passed the guardrail yet.
        )
    except (ValueError, jsonschema_rs.ReferencingError):
        return None  # A pattern in Python's own dialect, say. The runner judges the input.


def misfits(schema: JsonSchema, value: Any, name: str) -> str:
    """What is wrong with the value, or nothing."""
    validator = _validator(schema)
    problems = _problems(validator, value, 8, name) if validator else ()
    return "; ".join(f"{place}: {problem}" for place, problem in problems)


def _problems(
    validator: jsonschema_rs.Validator, value: Any, most: int, name: str = "input"
) -> Iterator[tuple[str, str]]:
    for error in islice(validator.iter_errors(value), most):
        yield ".".join(map(str, [name, *error.instance_path]))[:200], error.message[:300]


class Catalogue:
    def __init__(self, bus: Bus) -> None:
        self._pools = bus.settings.all_pools
        self._aliases = bus.settings.models.keys()
        self._mirrors = {pool: agents_of(bus, pool) for pool in self._pools}
        self._known: dict[str, tuple[int, dict[str, Registered]]] = {}

    @asynccontextmanager
    async def mirroring(self) -> AsyncIterator["Catalogue"]:
        async with AsyncExitStack() as stack:
            for mirror in self._mirrors.values():
                await stack.enter_async_context(mirror.mirroring())
            yield self

    async def refresh(self) -> None:
        """An agent may have been registered a moment ago."""
        await asyncio.gather(*(mirror.refresh() for mirror in self._mirrors.values()))

    def usable_by(self, tenant: str) -> list[AgentSpec]:
        return [spec for pool in self._pools_of(tenant) for spec in self._mirrors[pool].items]

    def has(self, agent: str) -> bool:
        return any(spec.name == agent for pool in self._mirrors.values() for spec in pool.items)

    def offers(self, tenant: str, agent: str) -> bool:
        return self._look_up(tenant, agent) is not None

    async def find(self, tenant: str, agent: str) -> Registered:
        if found := self._look_up(tenant, agent):
            return found
        await self.refresh()
        if found := self._look_up(tenant, agent):
            return found
        known = ", ".join(spec.name for spec in self.usable_by(tenant))
        hint = (
            f"The agents are: {known}." if known else "Start a runner, or run `tailrace register`."
        )
        raise NotFound(f"There is no agent named {agent!r}. {hint}", code=ErrorCode.UNKNOWN_AGENT)

    def require_models(self, aliases: Iterable[str]) -> None:
        for alias in aliases:
            if alias not in self._aliases:
                known = ", ".join(self._aliases) or "none"
                message = f"models: no model has the alias {alias!r}. The aliases are: {known}."
                raise RequestError(message, code=ErrorCode.INVALID_TASK)

    def _look_up(self, tenant: str, agent: str) -> Registered | None:
        for pool in self._pools_of(tenant):
            mirror = self._mirrors[pool]
            revision, agents = self._known.get(pool, (0, {}))
            if revision != mirror.revision:
                agents = {spec.name: Registered(pool, spec) for spec in mirror.items}
                self._known[pool] = mirror.revision, agents
            if agent in agents:
                return agents[agent]
        return None

    def _pools_of(self, tenant: str) -> Iterator[str]:
        for name, pool in self._pools.items():
            if pool.tenants is None or tenant in pool.tenants:
                yield name
