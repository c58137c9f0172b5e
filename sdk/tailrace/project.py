"""Finds the project's folder and its files, without reading the settings."""

import os
from pathlib import Path

from tailrace.errors import ConfigError

FILE_NAME = "tailrace.toml"
DEV_FOLDER = ".tailrace"
DEV_SETTINGS = "settings.json"


def find_config(path: Path | None = None) -> Path | None:
    """`path`, else TAILRACE_CONFIG, else the nearest tailrace.toml in this folder or above."""
    if named := path or os.environ.get("TAILRACE_CONFIG"):
        if not Path(named).is_file():
            given_by = "The configuration's path" if path else "TAILRACE_CONFIG"
            raise ConfigError(f"{given_by} is {named}, which is not a file. Name a {FILE_NAME}.")
        return Path(named).absolute()
    here = Path.cwd()
    candidates = (folder / FILE_NAME for folder in (here, *here.parents))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def project_root(path: Path | None = None) -> Path:
    """The folder that `app` modules are imported from: the file's, or else the current one."""
    found = find_config(path)
    return found.parent if found else Path.cwd()
