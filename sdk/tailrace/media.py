"""Images and documents, as fields of an agent's input or as what a tool returns."""

import base64
import mimetypes
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from tailrace.ports import Capabilities
from tailrace_schemas.conversation import JsonSchema, Media

MAX_ATTACHMENT_BYTES = 20 << 20
ATTACH = "tailrace.attach"
"""In a serialization's context: a function that takes each attachment, and gives its label."""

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

    def suits(self, model: Capabilities) -> bool:
        return model.vision if self.media_type.startswith("image/") else model.documents

    @field_validator("data")
    @classmethod
    def _is_within_limit(cls, data: bytes) -> bytes:
        if not 0 < len(data) <= MAX_ATTACHMENT_BYTES:
            raise ValueError(f"an attachment has from 1 byte to 20 MiB, not {len(data)} bytes")
        return data

    @model_serializer(mode="wrap")
    def _or_label(self, whole: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        attach = info.context.get(ATTACH) if isinstance(info.context, dict) else None
        return attach(self) if attach else whole(self)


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
