"""A profile's type: a Pydantic model whose fields are learnt, and stored, one at a time."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from pydantic import BaseModel, Field, create_model

from tailrace.errors import ConfigError
from tailrace.shapes import Shape


class ProfileType[Profile: BaseModel]:
    def __init__(self, kind: type[Profile]) -> None:
        if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
            raise ConfigError("A profile's type is a Pydantic model.")
        self._kind = kind
        self._shape: Shape[Profile] = Shape(kind, "The profile")
        optional: dict[str, Any] = {
            name: (
                Annotated[field.annotation, *field.metadata, Field()] | None,
                Field(None, description=field.description),
            )
            for name, field in kind.model_fields.items()
        }
        self.change: type[BaseModel] = create_model(f"{kind.__name__}Change", **optional)
        """The same fields, each with its constraints, and none required."""

    def own(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Agents with other types may keep other fields in the same profile."""
        return {name: stored[name] for name in self._kind.model_fields if name in stored}

    def whole(self, stored: Mapping[str, Any]) -> Profile:
        """Raises Misfit."""
        return self._shape.parse_json(msgspec.json.encode(self.own(stored)), by_name=True)
