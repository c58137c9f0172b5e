"""Values given on the command line: as they are, as `-` for stdin, or as `@FILE`."""

import re
import sys
from pathlib import Path
from typing import Any

import msgspec

from tailrace.errors import InvalidInput, RequestError
from tailrace_schemas.catalogue import AgentSpec
from tailrace_schemas.conversation import JsonSchema
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.task import MAX_TASK_BYTES

_DURATION = re.compile(r"([1-9][0-9]{0,8})([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def read_text(argument: str) -> str:
    if argument != "-" and not argument.startswith("@"):
        return argument
    source = "stdin" if argument == "-" else argument[1:]
    try:
        if argument == "-":
            content = sys.stdin.buffer.read(MAX_TASK_BYTES + 1)
        else:
            with Path(source).open("rb") as file:
                content = file.read(MAX_TASK_BYTES + 1)
    except OSError as error:
        raise InvalidInput(
            f"Cannot read {source!r}: {error.strerror}. "
            "Text that begins with @ must come by stdin, as `-`."
        ) from None
    if len(content) > MAX_TASK_BYTES:
        raise InvalidInput(
            f"{source} is over the limit of {MAX_TASK_BYTES:,} bytes.", code=ErrorCode.TOO_LARGE
        )
    try:
        return content.decode("utf-8-sig").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{source} is not UTF-8, at byte {error.start}.") from None


def parse_json(text: str, expected: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{expected} ({error}).") from None


def seconds_in(duration: str, option: str) -> int:
    if not (parts := _DURATION.fullmatch(duration)):
        raise RequestError(f"{option} is a number and s, m, h or d, like 90d; not {duration!r}.")
    return int(parts[1]) * _SECONDS[parts[2]]


def input_for(agent: AgentSpec, text: str) -> Any:
    """Text for a text agent; else JSON, or text for the one string that its input requires."""
    if agent.input_schema is None:
        return text
    field = _only_text_field(agent.input_schema)
    if field is not None and not text.lstrip().startswith("{"):
        return {field: text}
    return parse_json(text, f"{agent.name} takes JSON: {outline(agent.input_schema)}")


def outline(schema: JsonSchema | None) -> str:
    """A schema in a few words, such as `{message, order_id?}`."""
    if schema is None:
        return "text"
    root = _resolved(schema, schema)
    if "properties" not in root:
        return str(root.get("type", "any value"))
    required = root.get("required", ())
    fields = (name if name in required else f"{name}?" for name in root["properties"])
    return f"{{{', '.join(fields)}}}"


def _only_text_field(schema: JsonSchema) -> str | None:
    match _resolved(schema, schema):
        case {"required": [str(name)], "properties": fields} if (
            _resolved(fields.get(name, {}), schema).get("type") == "string"
        ):
            return name
    return None


def _resolved(schema: JsonSchema, root: JsonSchema) -> JsonSchema:
    """Pydantic writes enums, and models that contain themselves, as references."""
    name = schema.get("$ref", "").removeprefix("#/$defs/")
    target: JsonSchema = root.get("$defs", {}).get(name, schema)
    return target
