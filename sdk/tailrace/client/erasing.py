"""Erasing a user, or all of a tenant's data."""

import asyncio
import time
from urllib.parse import quote

from tailrace.client.base import BaseClient
from tailrace.errors import RequestError, Unavailable
from tailrace_schemas.erasure import Receipt
from tailrace_schemas.task import is_label


class ErasureMethods(BaseClient):
    async def erase_user(self, user: str, *, wait: float = 600) -> Receipt:
        """Cancel the user's runs, and remove all that is kept of the user. Repeating it is safe.

        After about `wait` seconds it raises Unavailable, and the erasure goes on.
        """
        if not is_label(user):
            raise RequestError("A user's id is 1 to 256 characters, with no control code.")
        # With a bare slash before it, a user called `..` would be resolved as a path.
        slash = "%2F" if user in (".", "..") else "/"
        return await self._erase(f"/v1/users{slash}{quote(user, safe='')}", wait)

    async def erase_tenant(self, *, wait: float = 600) -> Receipt:
        """Erase every run and memory of the client's tenant. It takes the operator's token."""
        return await self._erase("/v1/data", wait)

    async def _erase(self, path: str, wait: float) -> Receipt:
        give_up = time.monotonic() + wait
        while True:
            try:
                return await self.request("DELETE", path, Receipt)
            except Unavailable as error:
                is_unreachable = error.__cause__ is not None
                if is_unreachable or time.monotonic() >= give_up:
                    raise
                await asyncio.sleep(error.retry_after)
