"""Seals: proof that the gateway gave a run to whoever holds one.

A run's seal is a keyed hash of its tenant and id, under a key that no pool sees. It ends the run's
journal subject, travels in the wake, and goes with all that a runner asks for the run.
"""

from hashlib import blake2b
from hmac import compare_digest

import msgspec

from tailrace_schemas import names


class Permit(msgspec.Struct, frozen=True, array_like=True):
    tenant: str = ""
    run: str = ""
    seal: str = ""


class Sealer:
    def __init__(self, key: bytes) -> None:
        self._seals = blake2b(key=key, digest_size=16, person=b"run")
        self._signatures = blake2b(key=key, digest_size=16, person=b"acceptance")

    def seal(self, tenant: str, run: str) -> str:
        return _finished(self._seals, f"{tenant} {run}".encode())

    def honours(self, permit: Permit) -> bool:
        return bool(
            names.RUN.fullmatch(permit.run)
            and compare_digest(permit.seal.encode(), self.seal(permit.tenant, permit.run).encode())
        )

    def signature(self, acceptance: bytes | msgspec.Raw) -> str:
        """An acceptance fixes a run's pool, user and rights, so no runner may write one."""
        return _finished(self._signatures, acceptance)


def _finished(keyed: blake2b, text: bytes | msgspec.Raw) -> str:
    digest = keyed.copy()
    digest.update(memoryview(text))
    return digest.hexdigest()
