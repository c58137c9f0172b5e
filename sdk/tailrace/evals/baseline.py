"""The scores of an earlier eval. Besides the cases' ids it holds no text, so it can be shared."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from tailrace.errors import InvalidInput
from tailrace.evals.files import read_text


class Scores(Struct, frozen=True):
    fingerprint: str
    values: dict[str, Annotated[list[float], Meta(min_length=1)]]
    """Of each repeat, by metric."""


class Baseline(Struct, frozen=True):
    agent: str
    version: str
    cases: dict[str, Scores]
    judges: dict[str, str] = {}
    """The fingerprint of each judge, whose scores mean something else once it changes."""
    format: Literal[1] = 1

    @staticmethod
    def load(path: str | PathLike[str]) -> "Baseline":
        try:
            return msgspec.json.decode(read_text(Path(path)), type=Baseline)
        except msgspec.DecodeError as error:
            raise InvalidInput(f"{path} is not a baseline: {error}.") from None

    def save(self, path: str | PathLike[str]) -> None:
        """With one line for each case, so that a diff shows which changed."""
        fields = msgspec.to_builtins(self)
        cases = ",\n".join(f"  {_json(name)}: {_json(each)}" for name, each in self.cases.items())
        head = "".join(f" {_json(k)}: {_json(v)},\n" for k, v in fields.items() if k != "cases")
        write_text(Path(path), f'{{\n{head} "cases": {{\n{cases}\n }}\n}}\n')


def write_text(path: Path, text: str) -> None:
    """Whole or not at all."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}.") from None


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
