"""`tailrace route`. It reads the project's configuration, and probes this machine."""

import shutil
import tempfile
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tomlkit
from cyclopts import App
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace.config import Settings
from tailrace.config.harness import Remedy
from tailrace.config_loader import configured_settings
from tailrace.errors import ConfigError, RequestError
from tailrace.harness.capabilities import Registry
from tailrace.harness.policy import profile_of
from tailrace.harness.probes import probe
from tailrace.harness.router import decide
from tailrace.project import FILE_NAME, find_config
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import duration, err, one_line, table
from tailrace_schemas.routes import (
    PROFILES_OF,
    ModelClass,
    Permissions,
    Routing,
    TaskProfile,
    TaskRole,
)

app = App(name="route", help="See and change which harness does each kind of coding task.")

type _Table = MutableMapping[str, Any]

_ACTIONS = {
    "run": "runs on",
    "confirm": "waits for a person, then runs on",
    "skip": "is skipped",
    "fail": "fails",
}


@app.command(name="list", sort_key=1)
async def list_routes(*, common: Common = DEFAULTS) -> None:
    """Show how each harness stands on this machine, and where each profile would go."""
    settings, registry = await _probed(common)
    routes = [
        decide(role, profile, registry, settings.harness)
        for role, profiles in PROFILES_OF.items()
        for profile in profiles
    ]
    harnesses = {
        name: {
            "adapter": each.adapter,
            "availability": each.availability,
            "detail": each.detail,
            "profiles": each.profiles,
            "models": each.models,
            "capabilities": each.capabilities,
            "read_only": each.capabilities.read_only,
        }
        for name, each in registry.items()
    }
    common.show({"harnesses": harnesses, "routes": routes}, lambda _: _listing(registry, routes))


@app.command(sort_key=2)
async def explain(
    *, role: TaskRole, profile: TaskProfile | None = None, common: Common = DEFAULTS
) -> None:
    """Show where a task would go, and why not to each other harness.

    Args:
        role: The task's role.
        profile: One of that role's profiles. Its first, if left out.
    """
    settings, registry = await _probed(common)
    common.show(decide(role, profile, registry, settings.harness), _explanation)


@app.command(sort_key=3)
async def override(
    *,
    role: TaskRole,
    profile: TaskProfile | None = None,
    harness: str | None = None,
    model: str | None = None,
    model_class: ModelClass | None = None,
    permissions: Permissions | None = None,
    timeout: float | None = None,
    if_unavailable: Remedy | None = None,
    clear: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Change a role's route, or one profile's, in tailrace.toml.

    Args:
        role: The role.
        profile: Change only this one of its profiles.
        harness: The harness to use.
        model: An alias, in place of the class.
        model_class: The class of model.
        permissions: The permission profile.
        timeout: Seconds for one turn.
        if_unavailable: What to do when the harness cannot be used.
        clear: First remove what was set for it.
    """
    profile_of(role, profile)
    given = {
        "harness": harness,
        "model": model,
        "model_class": model_class,
        "permissions": permissions,
        "timeout": timeout,
        "if_unavailable": if_unavailable,
    }
    changes = {key: value for key, value in given.items() if value is not None}
    if not (changes or clear):
        raise RequestError("Say what to change, such as --harness codex, or give --clear.")
    if model is not None and model not in configured_settings().models:
        raise ConfigError(f"No model has the alias {model!r}.")

    def change(route: _Table) -> None:
        for key in route.keys() & given.keys() if clear else ():
            del route[key]
        route.update(changes)

    _edit(["routes", role, *(["profiles", profile] if profile else [])], change)
    await explain(role=role, profile=profile, common=common)


@app.command(sort_key=4)
async def disable(harness: str, /, *, undo: Flag = False, common: Common = DEFAULTS) -> None:
    """Give a harness no more tasks, in tailrace.toml.

    Args:
        harness: Its name.
        undo: Enable it again.
    """
    if harness not in (known := configured_settings().harness.all_programs):
        raise ConfigError(f"{harness!r} is not a harness; there are {', '.join(known)}.")
    _edit(["programs", harness], lambda program: program.update(enabled=undo))
    await list_routes(common=common)


async def _probed(common: Common) -> tuple[Settings, Registry]:
    settings = configured_settings()
    return settings, await probe(settings, common.tenant)


def _edit(keys: Sequence[str], change: Callable[[_Table], None]) -> None:
    """Keeps comments and layout. The file is replaced whole, and only by one that is valid."""
    found = find_config()
    if found is None:
        raise ConfigError(f"There is no {FILE_NAME} here or above. `tailrace init` writes one.")
    configured_settings(found)
    path = found.resolve()
    document = tomlkit.parse(path.read_bytes().decode("utf-8-sig"))
    place: Any = document
    for depth, key in enumerate(["harness", *keys]):
        if key not in place:
            is_inline = isinstance(place, tomlkit.items.InlineTable)
            nested = partial(tomlkit.table, is_super_table=depth < len(keys))
            place[key] = tomlkit.inline_table() if is_inline else nested()
        place = place[key]
    change(place)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(tomlkit.dumps(document).encode())
            try:
                configured_settings(draft)
            except ConfigError as error:
                raise ConfigError(error.message.replace(str(draft), "Not changed")) from None
            shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None
    err.print(one_line(f"Changed {path}. Runners read it when they start.", "dim"), soft_wrap=True)


def _listing(registry: Registry, routes: Sequence[Routing]) -> RenderableType:
    harnesses = [
        (name, each.adapter, each.availability, each.detail) for name, each in registry.items()
    ]
    rows = [
        (
            each.role,
            each.profile,
            *((each.route.harness, each.route.model) if each.route else (f"({each.action})", "")),
            each.permissions,
            each.reason,
        )
        for each in routes
    ]
    return Group(
        table(["Harness", "Adapter", "Availability", "Detail"], harnesses, empty=""),
        Text(),
        table(["Role", "Profile", "Harness", "Model", "Permissions", "Reason"], rows, empty=""),
    )


def _explanation(routing: Routing) -> RenderableType:
    route = routing.route
    where = f" {route.harness}, with the model {route.model}" if route else ""
    lines = [
        f"{routing.role}/{routing.profile} {_ACTIONS[routing.action]}{where}: {routing.reason}",
        f"{routing.model_class}, {routing.permissions}, up to {duration(routing.timeout)}",
        f"Fallbacks: {', '.join(route.fallbacks if route else ()) or 'none'}",
    ]
    rejected = [
        (each.harness, routing.availability[each.harness], each.reason, each.detail)
        for each in routing.rejected
    ]
    return Group(
        *map(one_line, lines),
        Text(),
        table(["Not", "Availability", "Reason", "Detail"], rejected, empty=""),
    )
