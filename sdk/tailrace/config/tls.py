"""The `[tls]` section. Postgres has no table here, since its URL says all of this."""

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from tailrace.config.base import Section
from tailrace.errors import ConfigError

if TYPE_CHECKING:
    import ssl

PemFile = Annotated[str, Field(min_length=1)]


class TlsFiles(Section):
    ca: PemFile | None = None
    """The authorities to trust, in place of the system's."""
    cert: PemFile | None = None
    key: PemFile | None = None

    @model_validator(mode="after")
    def _is_a_pair(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("a client certificate needs both cert and key")
        return self


class TlsConfig(Section):
    nats: TlsFiles | None = None
    qdrant: TlsFiles | None = None


def tls_context(files: TlsFiles | None) -> "ssl.SSLContext | None":
    """One that checks the server's certificate and name. Nothing turns that off."""
    if files is None:
        return None
    import ssl

    reading = files.ca
    try:
        context = ssl.create_default_context(cafile=files.ca)
        if files.cert is not None:
            reading = f"{files.cert} with {files.key}"
            context.load_cert_chain(files.cert, files.key, password="")  # Or it would prompt.
    except OSError as error:
        raise ConfigError(
            f"[tls] cannot use {reading}: {error.strerror}. Name PEM files, with no passphrase."
        ) from None
    return context
