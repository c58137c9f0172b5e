"""What a dataset holds."""

import re
import unicodedata
from typing import Any, Literal

import msgspec
import pydantic_core
from msgspec import Struct, structs

from tailrace_schemas import names
from tailrace_schemas.errors import ErrorCode

type Order = Literal["exact", "in_order", "any_order"]


class Call(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A tool call: one that a case expects, one that it recorded, or one that a trial made."""

    tool: str
    arguments: dict[str, Any] = {}
    result: Any = None
    failed: bool = False
    """The result is an error's text."""


class Ruling(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a person says when a call is put to them."""

    tool: str
    arguments: dict[str, Any] = {}
    """It is for calls that have these."""
    decision: Literal["approve", "deny", "answer"] = "approve"
    text: str = ""
    """The answer to a question, or the reason for a denial."""
    edited: dict[str, Any] | None = None
    """Approve these arguments instead."""


class Case(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    input: Any
    expected: Any = None
    """The output. Of an object, only the fields that are named here are checked."""
    id: str = ""
    tools: list[str | Call] | None = None
    """The calls that the model should ask for."""
    order: Order = "exact"
    forbidden: list[str] = []
    schema: dict[str, Any] | None = None
    error: ErrorCode | None = None
    """The run should fail, with this code."""
    user: str | None = None
    project: str | None = None
    context: Any = None
    untrusted: bool = False
    returns: dict[str, Any] = {}
    """What a tool returns in place of running, by the tool's name."""
    recorded: list[Call] = []
    """Results that stand in for calls with the same arguments."""
    approvals: list[Ruling] = []
    """Stand in for the people whom the run asks."""
    metadata: dict[str, Any] = {}
    """For people and for custom metrics."""

    @property
    def fingerprint(self) -> str:
        """Changes with anything that could change a score, so that only like is compared."""
        scored = as_json(structs.replace(self, id="", metadata={}))
        text = msgspec.json.encode(scored, order="sorted").decode()
        return names.digest(canonical(text))[:12]

    @property
    def name(self) -> str:
        """The id, or else one that stays the same when the dataset is reordered."""
        if self.id:
            return self.id
        given = as_json(self.input)
        parts = [given[key] for key in sorted(given)] if isinstance(given, dict) else [given]
        words = re.findall(r"\w+", " ".join(canonical(str(part))[:60] for part in parts).lower())
        return "-".join([*words[:4], self.fingerprint[:8]])


class Label(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An output with the ruling that a judge should reach on it."""

    input: Any
    output: Any
    label: bool
    expected: Any = None
    id: str = ""
    metadata: dict[str, Any] = {}


def as_json(value: object) -> Any:
    """Plain JSON values, from any mixture of ours, Pydantic's and Python's."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_from_pydantic))


def _from_pydantic(value: object) -> Any:
    return pydantic_core.to_jsonable_python(value, by_alias=True, fallback=repr)


def canonical(text: str) -> str:
    """Without the differences that an editor makes and a reader cannot see."""
    return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n").replace("\xa0", " "))


def brief(value: object, limit: int = 200) -> str:
    """A value as it is quoted in a message."""
    text = msgspec.json.encode(value, enc_hook=_from_pydantic).decode()
    return text if len(text) <= limit else f"{text[:limit]}…"
