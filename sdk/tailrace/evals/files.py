"""The rows of a JSONL, YAML or CSV file, each with its line."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from tailrace.errors import InvalidInput

MAX_BYTES = 64 << 20
_MAX_YAML_VALUES = 5_000_000
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_SPACE = re.compile(r"\s*")
_SPACE_OR_COMMA = re.compile(r"\s*,?\s*")

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
YAML_SUFFIXES = ".yaml", ".yml"
CSV_SUFFIXES = ".csv", ".tsv"


class Row(NamedTuple):
    line: int
    fields: Any


class BadLine(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def rows_in(path: Path, encoding: str = "utf-8") -> list[Row]:
    readers = {JSON_SUFFIXES: _json_rows, YAML_SUFFIXES: _yaml_rows, CSV_SUFFIXES: _csv_rows}
    reader = next((each for kind, each in readers.items() if path.suffix.lower() in kind), None)
    if reader is None:
        raise InvalidInput(f"{path}: a dataset's name ends in .jsonl, .json, .yaml, .csv or .tsv.")
    try:
        return list(reader(read_text(path, encoding)))
    except BadLine as mistake:
        raise InvalidInput(f"{path}, {mistake}") from None
    except RecursionError:
        raise InvalidInput(f"{path} is nested too deeply.") from None


def read_text(path: Path, encoding: str = "utf-8") -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InvalidInput(f"{path} is over the limit of {MAX_BYTES >> 20} MiB.")
        return path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise InvalidInput(f"There is no encoding named {encoding!r}.") from None
    except UnicodeError:
        raise InvalidInput(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, such as "
            "cp1252 or utf-16."
        ) from None


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        (key, _), *_ = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key!r} is given twice")
    return found


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_no_constant)


def parse_json(text: str) -> Any:
    """Raise ValueError if it is not JSON."""
    return _JSON.decode(text)


def _json_rows(text: str) -> Iterator[Row]:
    """One value after another, however they are laid out; or one array of them."""
    text = text.rstrip()
    at = _after(_SPACE, text, 0)
    if is_array := text.startswith("[", at) and text.endswith("]"):
        text, at = text[:-1], _after(_SPACE, text, at + 1)
    line, counted = 1, 0
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, end = _JSON.raw_decode(text, at)
        except json.JSONDecodeError as error:
            problem = f"it is not JSON, at column {error.colno} ({error.msg})."
            raise BadLine(error.lineno, problem) from None
        except ValueError as error:
            raise BadLine(line, f"{error}.") from None
        yield Row(line, value)
        at = _after(_SPACE_OR_COMMA if is_array else _SPACE, text, end)


def _after(space: re.Pattern[str], text: str, at: int) -> int:
    found = space.match(text, at)
    assert found is not None, "it matches nothing too"
    return found.end()


class _Yaml(yaml.SafeLoader):
    """Only JSON's spellings are typed, so `no`, `007`, `12:30` and dates stay text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not getattr(node, "is_flat", False):  # A merge may repeat keys, which is its purpose.
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            try:
                _without_repeats([(key.value, None) for key in keys])
            except ValueError as error:
                raise BadLine(node.start_mark.line + 1, f"{error}.") from None
            node.is_flat = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)


class YamlWriter(yaml.SafeDumper):
    """It quotes any text that our reader, or another, would take for something else."""


for _tag, _spelling in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(?:0|[1-9][0-9]{0,99})",
    "float": r"-?(?:0|[1-9][0-9]*)\.[0-9]+(?:[eE][-+]?[0-9]{1,3})?",
    "merge": "<<",
}.items():
    _rule = f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_spelling})$"), None
    _Yaml.add_implicit_resolver(*_rule)
    YamlWriter.add_implicit_resolver(*_rule)


def _yaml_rows(text: str) -> Iterator[Row]:
    """A list, or one row in each document."""
    try:
        loader, left = _Yaml(text), _MAX_YAML_VALUES
        while loader.check_node():
            document = loader.get_node()
            assert document is not None
            for node in document.value if isinstance(document, yaml.SequenceNode) else [document]:
                line = node.start_mark.line + 1
                if (left := left - _size(node, {})) < 0:
                    raise BadLine(line, f"aliases expand to over {_MAX_YAML_VALUES:,} values.")
                try:
                    fields = loader.construct_document(node)
                except (ValueError, LookupError, AttributeError):
                    raise BadLine(line, "a value does not fit its !!tag.") from None
                if fields is not None:
                    yield Row(line, fields)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadLine(line, f"it is not YAML ({error.problem}).") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadLine(line, "it is not YAML (it holds a control character).") from None


def _size(node: yaml.Node, known: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        inner = [value for _, value in node.value] if is_mapping else node.value
        known[id(node)] = 1 + sum(_size(each, known) for each in inner)
    return known[id(node)]


def _csv_rows(text: str) -> Iterator[Row]:
    """Every value is text. An empty cell is left out, and `a.b` is a field of the object `a`."""
    lines = io.StringIO(text).readlines()
    top, delimiter = _header_in(lines)
    reader = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = top + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        places = [_place(heading) for heading in header]
        _without_repeats([(".".join(place), None) for place in places if place != ("",)])
        line = top + reader.line_num + 1
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells) and cells != header:
                yield Row(line, _nested(places, cells, delimiter))
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"it is not CSV ({error}). Check this row's quotes.") from None
    except ValueError as error:
        raise BadLine(line, f"{error}.") from None


def _header_in(lines: list[str]) -> tuple[int, str]:
    """The header is the first line with a column for the input, which also shows the delimiter."""
    for number, line in enumerate(lines[:_LINES_ABOVE_HEADER]):
        delimiter = max(_DELIMITERS, key=line.count)
        if any(_place(cell.strip().strip('"'))[0] == "input" for cell in line.split(delimiter)):
            return number, delimiter
    raise BadLine(1, "there is no header with a column `input`, or `input.FIELD`.")


def _place(heading: str) -> tuple[str, ...]:
    first, *rest = (part.strip() for part in heading.split("."))
    return first.casefold(), *rest


def _nested(places: list[tuple[str, ...]], cells: list[str], delimiter: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for position, cell in enumerate(cells):
        if not cell:
            continue
        if position >= len(places) or (position and places[position] == ("",)):
            raise ValueError(
                f"cell {position + 1} has no heading. Put quotes around text that "
                f"holds {delimiter!r}"
            )
        *outer, name = places[position]
        within = fields
        for part in outer:
            within = within.setdefault(part, {}) if isinstance(within, dict) else within
        if not isinstance(within, dict) or name in within:
            raise ValueError(f"{places[position][0]} is given both whole and field by field")
        if name:  # A first column with no heading only numbers the rows.
            within[name] = cell
    return fields
