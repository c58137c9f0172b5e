"""Reads the settings from their sources.

The first of these that gives a key wins: code, the environment, tailrace.toml, what `tailrace dev`
recorded in the project's folder, the default.
"""

import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tailrace.config import Settings
from tailrace.config_mistakes import (
    Key,
    contradictions,
    dotted,
    explain,
    false_numbers,
    is_compound,
)
from tailrace.errors import ConfigError
from tailrace.project import DEV_FOLDER, DEV_SETTINGS, find_config, project_root

_PREFIX = "TAILRACE_"

type Table = dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Source:
    name: str
    values: Table


def load_settings(path: Path | None = None, **overrides: object) -> Settings:
    """The settings of the project whose file is `path`, or else is found by `find_config`.

    Tables are merged key by key: `load_settings(runner={"slots": 8})` changes that one value.
    """
    path = find_config(path)
    sources = _configured(path)
    sources.append(_Source("load_settings()", _as_tables(overrides)))
    dev_file = project_root(path) / DEV_FOLDER / DEV_SETTINGS
    if dev_file.exists():
        sources.insert(0, _dev_state(dev_file, _merged(sources)))
    return _validated(sources)


def configured_settings(path: Path | None = None) -> Settings:
    """The settings without what `tailrace dev` recorded: only what the user chose."""
    return _validated(_configured(find_config(path)))


def _configured(path: Path | None) -> list[_Source]:
    sources = [_Source(str(path), _read_toml(path))] if path else []
    return [*sources, *_environment(_merged(sources))]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None


def _read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f'{path}: not valid TOML: {error}. Write each key once, as key = "text" or key = 1, '
            "with straight quotes."
        ) from None


def _dev_state(path: Path, chosen: Table) -> _Source:
    tenants = chosen.get("tenants")
    try:
        values = json.loads(_read(path))
        # A tenant that is no longer configured must not live on through its token.
        values["tenants"] = {
            name: tenant
            for name, tenant in values["tenants"].items()
            if isinstance(tenants, dict) and name in tenants
        }
        for urls in values.get("services", {}).values():
            for key in urls.keys() & chosen.keys():
                del urls[key]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ConfigError(f"{path} is damaged. `tailrace dev` will write it again.") from None
    return _Source(str(path), values)


def _environment(known: Table) -> Iterator[_Source]:
    for variable, text in sorted(os.environ.items()):
        if not variable.startswith(_PREFIX) or variable.startswith(f"{_PREFIX}SECRET_") or not text:
            continue
        key = _spelt_as_in(known, variable.removeprefix(_PREFIX).split("__"))
        # TAILRACE_URL and its like belong to others, but a double underscore can only be ours.
        if len(key) == 1 and key[0] not in Settings.model_fields:
            continue
        value: Any = text
        if is_compound(key):
            try:
                value = json.loads(text)
            except (ValueError, RecursionError):
                raise ConfigError(
                    f"{variable}: {dotted(key)} is a table or a list. Write it as JSON, or set one "
                    f"key of a table with {variable}__KEY."
                ) from None
        for part in reversed(key):
            value = {part: value}
        yield _Source(variable, value)


def _spelt_as_in(table: object, parts: Sequence[str]) -> Key:
    """A variable's name has no lower case and no hyphen, so ACME_EU finds the file's `acme-eu`."""
    key = []
    for part in parts:
        names = table if isinstance(table, dict) else {}
        alike = (name for name in names if name.upper().replace("-", "_") == part)
        key.append(part.lower() if part.lower() in names else next(alike, part.lower()))
        table = names.get(key[-1])
    return tuple(key)


def _as_tables(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _as_tables(item) for key, item in value.items()}
    return value


def _merged(sources: Sequence[_Source]) -> Table:
    def merge(below: Any, above: Any) -> Any:
        if isinstance(below, dict) and isinstance(above, dict):
            return below | {key: merge(below.get(key), value) for key, value in above.items()}
        return above

    values: Table = {}
    for source in sources:
        values = merge(values, source.values)
    return values


def _validated(sources: Sequence[_Source]) -> Settings:
    values = _merged(sources)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        mistakes = [explain(detail) for detail in error.errors()]
    else:
        mistakes = [*false_numbers(values), *contradictions(settings)]
        if not mistakes:
            return settings
    # Raised outside the `except`, whose exception would carry the values, secrets included.
    raise ConfigError(
        "\n".join(f"{_origin(key, sources)}: {dotted(key)} {what}" for key, what in mistakes)
    )


def _origin(key: Key, sources: Sequence[_Source]) -> str:
    """The source that gave the key, or else the most of the way to it."""

    def depth(source: _Source) -> int:
        value: object = source.values
        for reached, part in enumerate(key):
            if not isinstance(value, dict) or part not in value:
                return reached
            value = value[part]
        return len(key)

    return max(reversed(sources), key=depth).name
