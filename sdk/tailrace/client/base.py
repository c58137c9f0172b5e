"""What every method of the client is made of: a request to the gateway."""

from typing import Self

from tailrace.client.address import locate
from tailrace.client.answers import decode
from tailrace.client.task import encode
from tailrace.client.transport import Patience, Query, Transport


class BaseClient:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        tenant: str | None = None,
        retry_for: float = 30,
    ) -> None:
        address = locate(url, token, tenant)
        self.url = address.url
        self._transport = Transport(address)
        self.retry_for = retry_for

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def request[Answer](
        self,
        method: str,
        path: str,
        returns: type[Answer],
        *,
        query: Query | None = None,
        body: object = None,
        repeatable: bool = False,
        retry_for: float | None = None,
    ) -> Answer:
        """Call any endpoint, and decode its JSON as `returns` (`NoneType` for no content).

        A POST that may have arrived is not sent again, unless it is `repeatable`.
        """
        answer = await self._transport.fetch(
            method,
            path,
            query=query,
            body=None if body is None else encode(body),
            patience=Patience(self.retry_for if retry_for is None else retry_for),
            repeatable=repeatable or method.upper() != "POST",
        )
        return decode(answer or b"null", returns)
