"""How each harness stands here, found by trying it. All of the router's I/O is in this module."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from tailrace.config import Settings
from tailrace.config.harness import ProgramConfig
from tailrace.errors import ConfigError, NotFound
from tailrace.harness.capabilities import CAPABILITIES, Harness, Registry
from tailrace.harness.programs import command_for
from tailrace.residents import residents_here
from tailrace.sandbox import NoSandbox, empty_folders, run, sandbox_for
from tailrace_schemas.routes import Availability, ModelClass

_FRESH_SECONDS = 300
_PROBE_SECONDS = 60

# For each class, the conventional aliases and task classes that stand for it, best first.
_CONVENTIONS: dict[ModelClass, tuple[str, ...]] = {
    "small-fast": ("cheap", "smart"),
    "structured-cheap": ("cheap", "smart"),
    "coding-strong": ("smart",),
    "reasoning-strong": ("reasoning", "smart"),
    "long-context-strong": ("smart",),
}


class _Finding(NamedTuple):
    availability: Availability
    detail: str


async def probe(settings: Settings, tenant: str | None) -> Registry:
    """With no tenant, nothing is blocked on a tenant's account."""
    programs = settings.harness.all_programs
    found = (_harness(settings, tenant, *each) for each in programs.items())
    return dict(zip(programs, await asyncio.gather(*found), strict=True))


async def _harness(
    settings: Settings, tenant: str | None, name: str, program: ProgramConfig
) -> Harness:
    assert program.adapter is not None
    aliases = list[str]()
    finding = barred(name, program, tenant) or await _installed(settings, program.command)
    if finding.availability == "available":
        aliases, problem = _callable(settings, CAPABILITIES[program.adapter].apis)
        finding = finding if aliases else problem
    models = {
        model_class: alias
        for model_class in _CONVENTIONS
        if (alias := _resolved(settings, program, model_class, aliases))
    }
    return Harness(program.adapter, *finding, program.profiles, tuple(aliases), models)


def barred(name: str, program: ProgramConfig, tenant: str | None) -> _Finding | None:
    key = f"harness.programs.{name}"
    if not program.enabled:
        return _Finding("disabled", f"{key}.enabled is false.")
    if tenant is not None and program.tenants is not None and tenant not in program.tenants:
        return _Finding("blocked_by_policy", f"{key}.tenants lacks {tenant}.")
    return None


def _callable(settings: Settings, apis: Sequence[str]) -> tuple[list[str], _Finding]:
    """The aliases that the model proxy can serve in these APIs, and why there may be none."""
    usable, problem = [], _Finding("unconfigured", f"No alias has the api {' or '.join(apis)}.")
    for alias, config in settings.models.items():
        if config.api in apis and config.cloud not in ("bedrock", "vertex"):
            try:
                residents_here().model(alias, settings)
                usable.append(alias)
            except ConfigError as error:
                lacks_key = error.message.startswith(f"models.{alias}.api_key_env")
                problem = _Finding(
                    "unauthenticated" if lacks_key else "unconfigured", error.message
                )
    return usable, problem


def _resolved(
    settings: Settings, program: ProgramConfig, model_class: ModelClass, usable: Sequence[str]
) -> str | None:
    conventional = [
        alias
        for wanted in _CONVENTIONS[model_class]
        for alias in (wanted, *(a for a in usable if wanted in settings.models[a].classes))
    ]
    candidates = program.models.get(model_class, conventional)
    return next((alias for alias in candidates if alias in usable), None)


@asynccontextmanager
async def _findings() -> AsyncIterator[dict[object, asyncio.Task[_Finding]]]:
    findings: dict[object, asyncio.Task[_Finding]] = {}
    try:
        yield findings
    finally:
        for each in findings.values():
            each.cancel()
        await asyncio.gather(*findings.values(), return_exceptions=True)


async def _installed(settings: Settings, command: Sequence[str]) -> _Finding:
    """Runs that ask together share one probe. Only a success is remembered."""
    if not command:
        return _Finding("available", "built in")
    findings = await residents_here().entered(_findings)
    key = command[0], settings.sandbox.model_dump_json()

    def expire(done: asyncio.Task[_Finding]) -> None:
        worked = not (done.cancelled() or done.exception()) and done.result()[0] == "available"
        if worked:
            done.get_loop().call_later(_FRESH_SECONDS, findings.pop, key)
        else:
            del findings[key]

    if key not in findings:
        findings[key] = asyncio.create_task(_version(settings, command[0]))
        findings[key].add_done_callback(expire)
    return await asyncio.shield(findings[key])


async def _version(settings: Settings, program: str) -> _Finding:
    """Asked in the sandbox, since that is where it has to run."""
    limits = settings.sandbox.limits.model_copy(update={"seconds": _PROBE_SECONDS, "output_mb": 1})
    try:
        async with empty_folders(settings) as folders:
            command = command_for(settings, [program, "--version"], "probe", folders)
            done = await run(sandbox_for(settings), replace(command, limits=limits))
    except NotFound as error:
        return _Finding("missing", error.message)
    except NoSandbox as error:
        return _Finding("unconfigured", error.message)
    said = (done.stdout if done.exit.ok else done.stderr).decode(errors="replace").strip()[:200]
    if done.exit.ok:
        return _Finding("available", said)
    return _Finding("missing", f"In the sandbox, `{program} --version` {done.exit}. {said}".strip())
