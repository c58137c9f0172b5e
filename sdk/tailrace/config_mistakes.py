"""Says what is wrong with a configuration, and how to fix it. No message quotes a secret."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from tailrace.config import ServiceUrls, Settings

type Key = tuple[str | int, ...]
type Mistake = tuple[Key, str]
"""A key, and the rest of a sentence that begins with it."""

_NAME_RULE = "up to 48 lower-case letters, digits, '-' and '_', starting with a letter or digit"
_FIXES = {
    "missing": "is missing. Add it.",
    "string_type": "must be text. Put it in quotes.",
    "dict_type": "must be a table. Write its keys under a [heading], or inside { }.",
    "model_type": "must be a table. Write its keys under a [heading], or inside { }.",
    "tuple_type": "must be a list. Write it inside [ ].",
    "int_parsing": "must be a whole number, with no unit.",
    "float_parsing": "must be a number, with no unit.",
    "string_pattern_mismatch": f"is not a valid name. Use {_NAME_RULE}.",
}
_MODULE = re.compile(r"(?!\d)\w+(\.(?!\d)\w+)*")
_TOKEN = re.compile(r"[!-~]+")


def dotted(key: Key) -> str:
    """The key as TOML writes it."""
    written = ""
    for part in key:
        if isinstance(part, int):
            written += f"[{part}]"
        else:
            written += "." + (part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part))
    return written.removeprefix(".")


def is_compound(key: Key) -> bool:
    kind = _type_at(key)
    return get_origin(kind) in (dict, tuple) or bool(_fields(kind))


def explain(error: ErrorDetails) -> Mistake:
    key = tuple(part for part in error["loc"] if part != "[key]")
    if error["type"] == "extra_forbidden":
        return key, f"is not a setting. {_instead_of(key)}"
    if error["type"] == "value_error":
        return key, f"is wrong: {error['ctx']['error']}."
    return key, _FIXES.get(error["type"]) or error["msg"].replace("Input should", "must") + "."


def false_numbers(value: object, key: Key = ()) -> Iterator[Mistake]:
    """Values that validation would let pass as numbers: `true` for 1, and `inf`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from false_numbers(item, (*key, name))
    elif isinstance(value, bool) and _type_at(key) is not bool:
        yield key, "must be a number, not true or false."
    elif isinstance(value, float) and not math.isfinite(value):
        yield key, "must be a finite number."


def contradictions(settings: Settings) -> Iterator[Mistake]:
    """Mistakes in settings that have the right shape."""
    yield from _in_pools(settings)
    yield from _in_tokens(settings)
    yield from _in_urls(settings)
    for alias, model in settings.models.items():
        if model.api_key_env is not None and not model.api_key_env.isidentifier():
            fix = 'must name an environment variable, such as "MY_KEY", and not be the key itself.'
            yield ("models", alias, "api_key_env"), fix
        for other in model.fallback:
            if other == alias or other not in settings.models:
                others = settings.models.keys() - {alias}
                fix = _did_you_mean(other, others) or "Each needs a [models.ALIAS] table."
                yield (
                    ("models", alias, "fallback"),
                    f"names {other}, which is no other alias. {fix}",
                )


def _in_pools(settings: Settings) -> Iterator[Mistake]:
    if settings.app and settings.pools:
        yield ("app",), "cannot be used with [pools]. Move it into a [pools.default] table."
    for name, pool in settings.all_pools.items():
        if not _MODULE.fullmatch(pool.app) or pool.app.endswith(".py"):
            key = ("app",) if settings.app else ("pools", name, "app")
            yield key, 'must be a module\'s name: "agents" for agents.py, "a.b" for a/b.py.'
        for tenant in pool.tenants or ():
            if tenant not in settings.tenants:
                fix = _did_you_mean(tenant, settings.tenants) or f"Add a [tenants.{tenant}] table."
                yield ("pools", name, "tenants"), f"names {tenant}, which is not a tenant. {fix}"


def _in_tokens(settings: Settings) -> Iterator[Mistake]:
    tokens = {("operator_token",): settings.operator_token} | {
        ("tenants", name, "token"): tenant.token for name, tenant in settings.tenants.items()
    }
    owners: dict[str, Key] = {}
    for key, secret in tokens.items():
        if secret is None:
            continue
        token = secret.get_secret_value()
        if not _TOKEN.fullmatch(token):
            yield key, "must be printable ASCII, with no space or line break, and not empty."
        elif (owner := owners.setdefault(token, key)) != key:
            yield key, f"is the same as {dotted(owner)}. Give each a token of its own."


def _in_urls(settings: Settings) -> Iterator[Mistake]:
    web = ("http", "https")
    urls: list[tuple[Key, str | None, tuple[str, ...]]] = [
        (("gateway", "url"), settings.gateway.url, web),
        *((("models", alias, "base_url"), m.base_url, web) for alias, m in settings.models.items()),
    ]
    owners: dict[Key, Settings | ServiceUrls] = {(): settings}
    owners |= {("services", name): own for name, own in settings.services.items()}
    for place, owner in owners.items():
        if owner.nats_url is not None:
            for server in owner.nats_url.get_secret_value().split(","):
                urls.append(((*place, "nats_url"), server, ("nats", "tls", "ws", "wss")))
        if owner.postgres_url is not None:
            url = owner.postgres_url.get_secret_value()
            urls.append(((*place, "postgres_url"), url, ("postgresql", "postgres")))
    for key, given, schemes in urls:
        if given is not None and not _is_url(given, schemes):
            yield key, f"must be a URL, such as {schemes[0]}://HOST:PORT."


def _is_url(text: str, schemes: Iterable[str]) -> bool:
    try:
        return "://" in text and urlsplit(text).scheme in schemes
    except ValueError:
        return False


def _instead_of(key: Key) -> str:
    name, allowed = str(key[-1]), _fields(_type_at(key[:-1]))
    if name in Settings.model_fields:
        return "Move it above the file's first [heading]."
    for section in Settings.model_fields:
        if name in _fields(_type_at((section,))) and not _did_you_mean(name, allowed):
            return f"Move it under [{section}]."
    return f"{_did_you_mean(name, allowed)} The keys here are: {', '.join(allowed)}.".lstrip()


def _did_you_mean(name: str, known: Iterable[str]) -> str:
    close = get_close_matches(name.lower(), list(known), n=1)
    return f"Did you mean {close[0]}?" if close else ""


def _type_at(key: Key) -> Any:
    """The type that the settings hold at `key`, if there is such a key."""
    kind: Any = Settings
    for part in key:
        kind = get_args(kind)[1] if get_origin(kind) is dict else _fields(kind).get(str(part))
        while get_origin(kind) in (Annotated, Union, UnionType):
            kind = next(inner for inner in get_args(kind) if inner is not NoneType)
    return kind


def _fields(kind: Any) -> dict[str, Any]:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return {}
