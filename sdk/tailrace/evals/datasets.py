"""Reading cases and labels from files, and adding a case to one."""

import difflib
import json
import re
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tailrace.errors import InvalidInput
from tailrace.evals.cases import Case, Label, as_json, brief
from tailrace.evals.files import (
    JSON_SUFFIXES,
    YAML_SUFFIXES,
    YamlWriter,
    parse_json,
    read_text,
    rows_in,
)

type File = str | PathLike[str]

_YES = "true", "yes", "y", "1", "pass"
_NO = "false", "no", "n", "0", "fail"
_OTHER_NAMES = {"output": "expected", "answer": "expected", "target": "expected"}
"""What other tools call it. Taken for metadata, it would leave every output unchecked."""


def load_cases(path: File, *, encoding: str = "utf-8") -> list[Case]:
    """The cases of a JSONL, JSON, YAML or CSV file. Raises InvalidInput, which names the line."""
    return _load(Path(path), Case, encoding)


def load_labels(path: File, *, encoding: str = "utf-8") -> list[Label]:
    """Labelled outputs, to test a judge on, from the same kinds of file."""
    return _load(Path(path), Label, encoding)


def add_case(path: File, case: Case) -> None:
    """Append to a JSONL or YAML dataset, or begin one. What is there stays as it is written."""
    path, fields = Path(path), {"id": case.name} | as_json(case)
    if path.suffix.lower() in YAML_SUFFIXES:
        # PyYAML would write these line breaks bare, and read them back as spaces.
        is_plain = not re.search("[\x85\u2028\u2029]", json.dumps(fields, ensure_ascii=False))
        entry = yaml.dump(
            [fields], Dumper=YamlWriter, sort_keys=False, allow_unicode=is_plain, width=100
        )
    elif path.suffix.lower() in JSON_SUFFIXES[:2]:
        entry = json.dumps(fields, ensure_ascii=False) + "\n"
    else:
        raise InvalidInput(
            f"{path}: a case is added to a .jsonl or .yaml file. An eval can take several files."
        )
    before = read_text(path) if path.exists() else ""
    if before and rows_in(path):
        if case.name in {each.name for each in load_cases(path)}:
            raise InvalidInput(f"{path} already has a case {case.name!r}.")
        if path.suffix.lower() in YAML_SUFFIXES and not _ends_in_a_list(before):
            entry = f"---\n{entry}"
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(entry if before.endswith("\n") or not before else f"\n{entry}")
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}.") from None


def _ends_in_a_list(text: str) -> bool:
    unindented = re.findall(r"^[^\s#].*", text, re.MULTILINE)
    return bool(unindented and re.match(r"-(\s|$)", unindented[-1]))


def _load[Kind: (Case, Label)](path: Path, kind: type[Kind], encoding: str) -> list[Kind]:
    loaded = []
    for row in rows_in(path, encoding):
        try:
            loaded.append(msgspec.convert(_fields(row.fields, kind.__struct_fields__), kind))
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{path}, line {row.line}: {error}.") from None
    if not loaded:
        raise InvalidInput(f"{path} holds no {kind.__name__.lower()}s.")
    return loaded


def _fields(row: object, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ValueError(f"expected an object with an `input`, and got {brief(row, 60)}")
    fields: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for given, value in as_json(row).items():
        name = given.strip().casefold()
        if name not in known:
            _refuse_if_misspelt(name, known)
            others[given] = value
        elif value is not None:
            try:
                fields[name] = _READERS.get(name, lambda same: same)(value)
            except ValueError as error:
                raise ValueError(f"{name} is {brief(value, 60)}, but {error}") from None
    if "input" not in fields:
        raise ValueError(f"there is no input, only {', '.join([*fields, *others]) or 'nothing'}")
    return fields | {"metadata": others | fields.get("metadata", {})}


def _refuse_if_misspelt(name: str, known: tuple[str, ...]) -> None:
    words = re.split(r"[\W_]+", name)
    meant = difflib.get_close_matches(name, known, 1, 0.8)
    meant += [word for word in words if word in ("expected", "tools")]
    if name in _OTHER_NAMES:
        meant.append(_OTHER_NAMES[name])
    if meant:
        raise ValueError(
            f"there is no field {name!r}. Name it {meant[-1]!r}, or put it under `metadata`"
        )


def yes_or_no(value: object) -> bool:
    if (word := str(value).strip().casefold()) not in (*_YES, *_NO):
        raise ValueError("it must be true or false")
    return word in _YES


def _text(value: object) -> object:
    return str(value) if type(value) is int else value


def _json(value: object) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("it must be JSON") from None


def _object(value: object) -> Any:
    if not isinstance(parsed := _json(value), dict):
        raise ValueError("it must be an object")
    return parsed


def _object_or_as_given(value: object) -> Any:
    return _json(value) if isinstance(value, str) and re.match(r'{\s*"', value) else value


def _names(value: object) -> Any:
    """As a list, or as a cell such as `find_order, refund`."""
    if isinstance(value, str) and not value.startswith("["):
        return re.findall(r"[^\s,;|]+", value)
    return _json(value)


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("id", "user", "project"), _text),
    **dict.fromkeys(("tools", "forbidden"), _names),
    **dict.fromkeys(("schema", "returns", "metadata"), _object),
    **dict.fromkeys(("untrusted", "label"), yes_or_no),
    **dict.fromkeys(("recorded", "approvals"), _json),
    "context": _object_or_as_given,
}
