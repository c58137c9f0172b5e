"""What the audit log may keep of a request. The log is for ever, so this errs towards less."""

import re
from typing import Annotated, Any, get_args, get_origin
from urllib.parse import quote

import msgspec
from msgspec import Struct, structs

from tailrace_gateway.refusals import without_secrets

WITHHELD = "(withheld)"

_LONGEST_VALUE = 1000
_SECRET_NAME = re.compile(r"(?:token|secret|password|credential)$")


def act_of(method: str, path: str) -> str:
    return f"{method} {quote(without_secrets(path[: 4 * _LONGEST_VALUE]))[:_LONGEST_VALUE]}"


def details_of(*parts: Struct | None) -> dict[str, Any]:
    """The fields that were given, but for secrets, long values and users' own content."""
    details = {}
    for part in parts:
        for field in structs.fields(part) if part is not None else ():
            value = getattr(part, field.name)
            made = field.default_factory
            if value in (None, field.default if made is msgspec.NODEFAULT else made()):
                continue
            is_content = not _is_typed(field.type) or field.name in getattr(part, "unaudited", ())
            is_kept = not is_content and _is_harmless(field.name, value)
            details[field.encode_name] = msgspec.to_builtins(value) if is_kept else WITHHELD
    return details


def _is_typed(kind: object) -> bool:
    return (get_args(kind)[0] if get_origin(kind) is Annotated else kind) is not Any


def _is_harmless(name: str, value: object) -> bool:
    text = msgspec.json.encode(value)
    if len(text) > _LONGEST_VALUE or _SECRET_NAME.search(name):
        return False
    return without_secrets(text.decode()) == text.decode()
