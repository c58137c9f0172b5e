"""Finding a tenant's secret by its name, in the environment or in a file."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tailrace.config import SECRET_PREFIX, SecretReference, ServiceUrls, Settings
from tailrace.config.base import SECRET_NAME
from tailrace.errors import ConfigError
from tailrace.project import project_root
from tailrace.scrubber import hide
from tailrace_schemas import names

MAX_SECRET_BYTES = 64 << 10
SHARED_FOLDER = "_shared"
"""No tenant's name begins with an underscore."""

_VENDORS_KEYS = (
    *("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "GOOGLE_API_KEY"),
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_CLIENT_SECRET"),
)


def read_secret(settings: Settings, tenant: str, name: str) -> str:
    """The tenant's own, else the shared one. Read each time, so a rotation applies at once."""
    if not re.fullmatch(SECRET_NAME, name):
        raise ConfigError(
            f"No secret can be named {name[:80]!r}: use letters and digits, joined by one - or _."
        )
    if not names.TENANT.fullmatch(tenant):
        raise ConfigError(f"No tenant can be named {tenant[:80]!r}.")
    for owner in (tenant, None):
        if reference := _reference(settings, owner, name):
            # Never the shared one instead: the call would act on the wrong account.
            value = _read(reference, name)
            hide(value, read_by=tenant)
            return value
    raise ConfigError(
        f"The secret {name!r} is not set. Set {variable_for(tenant, name)} or "
        f"{variable_for(None, name)}, or add it to [tenants.{tenant}.secrets]."
    )


def variable_for(tenant: str | None, name: str) -> str:
    """No two tenants share one.

    A name has no leading or doubled separator, so it starts after the last `__`. A shell cannot
    set a variable with a hyphen, and no tenant's name in capitals can spell `_dash_`.
    """
    owner = "" if tenant is None else f"{tenant.upper().replace('-', '_dash_')}__"
    return f"{SECRET_PREFIX}{owner}{name.upper().replace('-', '_')}"


def _reference(settings: Settings, tenant: str | None, name: str) -> SecretReference | None:
    owner = settings if tenant is None else settings.tenants.get(tenant)
    if owner is not None and name in owner.secrets:
        return owner.secrets[name]
    if os.environ.get(variable := variable_for(tenant, name)):
        return SecretReference.model_construct(env=variable)
    if settings.secrets_folder is not None:
        path = _path(settings.secrets_folder) / (tenant or SHARED_FOLDER) / name
        with suppress(FileNotFoundError):
            with suppress(PermissionError, NotADirectoryError):  # Reading it will say so.
                path.lstat()
            return SecretReference(file=str(path))
    return None


def _read(reference: SecretReference, name: str) -> str:
    try:
        if reference.file is not None:
            value = _read_file(_path(reference.file))
        else:
            value = os.environ.get(reference.env or "", "")
    except OSError as error:
        problem = f"cannot be read: {error.strerror or error}"
    else:
        if value:
            return value
        problem = "is empty" if reference.file else "is not set"
    raise ConfigError(
        f"The secret {name!r} is in {reference.file or reference.env}, which {problem}."
    )


def _read_file(path: Path) -> str:
    # Not blocking, since opening a pipe would stall every run in the process.
    with open(path, "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
        content = file.read(MAX_SECRET_BYTES + 1) or b""
    if len(content) > MAX_SECRET_BYTES:
        raise OSError(f"it is larger than {MAX_SECRET_BYTES:,} bytes")
    with suppress(UnicodeDecodeError):  # Which would carry the content.
        return content.decode().rstrip("\r\n")
    raise OSError("it is not UTF-8 text")


def _path(given: str) -> Path:
    return Path(given) if Path(given).is_absolute() else project_root() / given


_last_hidden: Settings | None = None


def hide_configured(settings: Settings) -> None:
    """Have the scrubber know every secret within reach, for code that finds one by another way."""
    global _last_hidden
    if settings is not _last_hidden:  # Library mode asks before each run.
        for value in (*_tools_secrets(settings), *_services_secrets(settings)):
            hide(value)
        _last_hidden = settings


def _tools_secrets(settings: Settings) -> Iterator[str]:
    yield from (os.environ[name] for name in os.environ if name.startswith(SECRET_PREFIX))
    owners = (settings.secrets, *(tenant.secrets for tenant in settings.tenants.values()))
    references = [reference for secrets in owners for reference in secrets.values()]
    if settings.secrets_folder is not None:
        files = _path(settings.secrets_folder).glob("[!.]*/[!.]*")
        references += [SecretReference(file=str(path)) for path in files]
    for reference in references:
        with suppress(ConfigError):  # Each service is given only the secrets that it needs.
            yield _read(reference, "")


def _services_secrets(settings: Settings) -> Iterator[str]:
    keyed = (settings.memory.embeddings, *settings.models.values())
    for variable in (*_VENDORS_KEYS, *(getattr(each, "api_key_env", None) for each in keyed)):
        yield os.environ.get(variable or "", "")
    tokens = (tenant.token for tenant in settings.tenants.values())
    for token in filter(None, (settings.operator_token, settings.memory.qdrant_api_key, *tokens)):
        yield token.get_secret_value()
    owners: list[Settings | ServiceUrls] = [settings, *settings.services.values()]
    for urls in filter(None, (url for o in owners for url in (o.nats_url, o.postgres_url))):
        for url in urls.get_secret_value().split(","):
            with suppress(ValueError):
                parts = urlsplit(url)
                yield unquote(parts.password or parts.username or "")
