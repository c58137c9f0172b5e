"""Proof that the gateway gave a run to a pool: keyed hashes, under a key that no pool sees.

A run's seal ends its journal's subject, so it never changes. Its permit goes with all that a runner
asks for the run: it says whose run that is, and it lapses. Both travel in the wake.
"""

import time
from hashlib import blake2b
from hmac import compare_digest

import msgspec

from tailrace.errors import Unavailable
from tailrace_schemas import names

# Each service checks a permit against its own clock, so one can outlive its run by this long.
PERMIT_SECONDS = 900.0

_encode = msgspec.json.Encoder().encode


class Bounds(msgspec.Struct, frozen=True, array_like=True):
    """As the run was accepted."""

    user: str = ""
    agent: str = ""
    project: str = ""
    principal: str = ""
    shares: tuple[str, ...] = ()
    """The ids of the budgets that it has from the runs above it."""


class Permit(msgspec.Struct, array_like=True):
    tenant: str = ""
    run: str = ""
    seal: str = ""
    bounds: Bounds = Bounds()
    until: int = 0
    """In milliseconds since the epoch."""
    signature: str = ""

    @property
    def seconds_left(self) -> float:
        return self.until / 1000 - time.time()

    def lapse(self) -> Unavailable | None:
        """Not a refusal: an honest runner is renewing it, and its run need only wait."""
        return None if self.seconds_left > 0 else Unavailable("The run's permit has lapsed.")


class Sealer:
    def __init__(self, key: bytes) -> None:
        self._seals = blake2b(key=key, digest_size=16, person=b"run")
        self._permits = blake2b(key=key, digest_size=16, person=b"permit")
        self._signatures = blake2b(key=key, digest_size=16, person=b"acceptance")
        self._stamps = blake2b(key=key, digest_size=16, person=b"revision")
        self._marks = blake2b(key=key, digest_size=16, person=b"mark")

    def seal(self, tenant: str, run: str) -> str:
        return _finished(self._seals, f"{tenant} {run}".encode())

    def is_seal(self, seal: str, tenant: str, run: str) -> bool:
        return bool(names.RUN.fullmatch(run)) and _same(seal, self.seal(tenant, run))

    def permit(self, tenant: str, run: str, bounds: Bounds, until: float) -> Permit:
        permit = Permit(tenant, run, self.seal(tenant, run), bounds, int(until * 1000))
        permit.signature = self._signature_of(permit)
        return permit

    def has_issued(self, permit: Permit) -> bool:
        """It may have lapsed since."""
        return _same(permit.signature, self._signature_of(permit))

    def signature(self, acceptance: bytes | msgspec.Raw) -> str:
        """An acceptance fixes a run's pool, user and rights, so no runner may write one."""
        return _finished(self._signatures, acceptance)

    def mark(self, purpose: str, text: str) -> str:
        return _finished(self._marks, f"{purpose} {text}".encode())

    def stamp(self, key: str, revision: int) -> int:
        return int(_finished(self._stamps, f"{key} {revision}".encode()), 16)

    def _signature_of(self, it: Permit) -> str:
        return _finished(self._permits, _encode((it.tenant, it.run, it.bounds, it.until)))


def _same(given: str, expected: str) -> bool:
    return compare_digest(given.encode(), expected.encode())


def _finished(keyed: blake2b, text: bytes | msgspec.Raw) -> str:
    digest = keyed.copy()
    digest.update(memoryview(text))
    return digest.hexdigest()
