"""Instructions made of named, versioned fragments."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tailrace.errors import ConfigError


@dataclass(frozen=True)
class Fragment:
    """A part of a prompt, such as its tone, with each version that it has had, oldest first."""

    name: str
    versions: Mapping[str, str]
    pin: str | None = None
    """The version in use, if not the latest. `[pins]` in the configuration overrides it."""

    def __post_init__(self) -> None:
        versions = self.versions
        if not (isinstance(versions, Mapping) and versions) or not all(
            isinstance(text, str) for pair in versions.items() for text in pair
        ):
            raise ConfigError(f'Fragment {self.name!r}: versions are written like {{"1": "text"}}.')
        self.version({})

    @classmethod
    def from_folder(cls, folder: str | Path, *, pin: str | None = None) -> Self:
        """Named for the folder, with a version for each `.md` or `.txt` file: `2` before `10`."""
        folder = Path(folder)
        files = sorted([*folder.glob("*.md"), *folder.glob("*.txt")], key=_natural_order)
        if not files:
            raise ConfigError(f"{folder} has no .md or .txt file, so the fragment has no version.")
        if len({file.stem for file in files}) < len(files):
            raise ConfigError(f"{folder} has one version both as .md and as .txt. Remove one.")
        try:
            texts = {file.stem: file.read_text(encoding="utf-8-sig").strip() for file in files}
        except UnicodeDecodeError as error:
            raise ConfigError(f"A file in {folder} is not UTF-8: {error.reason}.") from None
        return cls(folder.name, texts, pin)

    @property
    def latest(self) -> str:
        return list(self.versions)[-1]

    def text(self, pins: Mapping[str, str]) -> str:
        return self.versions[self.version(pins)]

    def version(self, pins: Mapping[str, str]) -> str:
        version = pins.get(self.name) or self.pin or self.latest
        if version not in self.versions:
            raise ConfigError(
                f"The fragment {self.name} has no version {version!r} to pin. "
                f"Its versions are: {', '.join(self.versions)}."
            )
        return version


def _natural_order(file: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", file.stem)]
