"""A backup's folder: its files, and the manifest that is written last and vouches for them."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tailrace.errors import RequestError

FORMAT = 1
MANIFEST = "manifest.json"

type Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,200}\Z")]
"""It goes into file names, subjects and SQL."""


class Stream(Struct, frozen=True):
    """Its file is NATS's own snapshot."""

    name: Name
    config: dict[str, Any]
    state: dict[str, Any]
    consumers: dict[Name, dict[str, Any]]
    """Each durable one's configuration, which starts it where it had come to."""

    @property
    def file(self) -> str:
        return f"stream.{self.name}.s2"


class Table(Struct, frozen=True):
    """Its file is in the text format of Postgres's COPY."""

    name: Name
    columns: list[Name]
    rows: int


class Schema(Struct, frozen=True):
    name: Name
    migrations: list[str]
    """In the order that they were applied. They, and not the backup, make the tables."""
    tables: list[Table]
    sequences: dict[Name, int]

    def file_of(self, table: str) -> str:
        return f"table.{self.name}.{table}.gz"


class Manifest(Struct, frozen=True):
    format: int
    release: str
    began_at: Annotated[datetime, Meta(tz=True)]
    """Whatever happened before this is in the backup."""
    finished_at: Annotated[datetime, Meta(tz=True)]
    nats_version: tuple[int, int]
    partitions: int
    streams: list[Stream]
    schemas: list[Schema]
    digests: dict[str, str]
    """The SHA-256 of each file."""

    @property
    def files(self) -> list[str]:
        tables = (each.file_of(table.name) for each in self.schemas for table in each.tables)
        return [*(stream.file for stream in self.streams), *tables]


class _Format(Struct):
    format: int
    release: str


class _Sealed(Struct):
    sha256: str
    backup: msgspec.Raw


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """Private, and on the disk once this ends."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    text = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
    with new_file(folder / MANIFEST) as file:
        file.write(
            msgspec.json.encode(_Sealed(hashlib.sha256(text).hexdigest(), msgspec.Raw(text)))
        )
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def verified(folder: Path) -> Manifest:
    """The manifest of a backup that is whole, and in a format that this release reads."""
    if not folder.is_dir():
        raise RequestError(f"{folder} is not a folder. Name one that `tailrace backup` made.")
    try:
        manifest = _decoded(folder, (folder / MANIFEST).read_bytes())
        for name in manifest.files:
            if digest_of(folder / name) != manifest.digests.get(name):
                raise RequestError(f"The backup in {folder} is damaged: {name} has changed.")
    except FileNotFoundError as error:
        missing = Path(error.filename).name
        raise RequestError(f"The backup in {folder} is partial: it has no {missing}.") from None
    except OSError as error:
        raise RequestError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The backup in {folder} is damaged: {MANIFEST}: {error}.") from None
    return manifest


def _decoded(folder: Path, text: bytes) -> Manifest:
    sealed = msgspec.json.decode(text, type=_Sealed)
    if hashlib.sha256(memoryview(sealed.backup)).hexdigest() != sealed.sha256:
        raise ValueError("it has changed")
    made = msgspec.json.decode(sealed.backup, type=_Format)
    if made.format > FORMAT:
        raise RequestError(
            f"The backup in {folder} has format {made.format}, and this release reads up to "
            f"{FORMAT}. Restore it with Tailrace {made.release} or later."
        )
    return msgspec.json.decode(sealed.backup, type=Manifest)
