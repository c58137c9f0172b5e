"""Images and documents, as fields of an agent's input or as what a tool returns."""

import base64
import mimetypes
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from tailrace_schemas.conversation import JsonSchema, Media

_Base64 = Annotated[
    bytes,
    BeforeValidator(lambda v: base64.b64decode(v, validate=True) if isinstance(v, str) else v),
    PlainSerializer(lambda data: base64.b64encode(data).decode(), when_used="json"),
    Field(repr=False, description="Base64."),
]


class Attachment(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    media_type: str
    data: _Base64
    name: str = ""

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        path = Path(path)
        return cls(
            media_type=mimetypes.guess_type(path)[0] or "", data=path.read_bytes(), name=path.name
        )


class Image(Attachment):
    model_config = ConfigDict(json_schema_extra={"x-attachment": "image"})

    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"]


class Document(Attachment):
    model_config = ConfigDict(json_schema_extra={"x-attachment": "document"})

    media_type: Literal["application/pdf"] = "application/pdf"


def kinds_in(schema: JsonSchema | None) -> set[str]:
    parts = [schema, *schema.get("$defs", {}).values()] if schema else []
    return {part["x-attachment"] for part in parts if "x-attachment" in part}


def detach(value: Any, label: str, found: list[Media]) -> Any:
    """A JSON value with a label in place of each attachment, which is added to `found`."""
    if isinstance(value, list):
        return [detach(item, label, found) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == Attachment.model_fields.keys():
        found.append(Media(value["media_type"], base64.b64decode(value["data"]), value["name"]))
        return label.format(number=len(found))
    return {key: detach(item, label, found) for key, item in value.items()}


def split_result(value: object, label: str) -> tuple[object, tuple[Media, ...]]:
    """What a tool returned, and apart from it the attachments: itself, or items of its list."""
    items = value if isinstance(value, list | tuple) else [value]
    found = [Media(i.media_type, i.data, i.name) for i in items if isinstance(i, Attachment)]
    if not found:
        return value, ()
    numbers = iter(range(1, len(found) + 1))
    rest = [label.format(number=next(numbers)) if isinstance(i, Attachment) else i for i in items]
    return rest[0] if len(rest) == 1 else rest, tuple(found)
