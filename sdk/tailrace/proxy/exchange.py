"""One client's request and its answer, whichever way they travel."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from tailrace.proxy.refusals import Refused


@dataclass(frozen=True, slots=True)
class Whole:
    """An answer in JSON."""

    body: bytes
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


class Exchange(ABC):
    """To write to a client that has left is no error, since its call must still be paid for."""

    def __init__(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        self.method, self.path = method, path
        self.headers = headers
        """By their names in lower case."""
        self._has_begun = False

    @abstractmethod
    async def read(self) -> bytes:
        """The body's next piece, or nothing at its end. All three may raise ConnectionError."""

    @abstractmethod
    async def _begin(self, status: int, headers: dict[str, str]) -> None: ...

    @abstractmethod
    async def _write(self, data: bytes) -> None: ...

    async def begin(self, status: int, headers: dict[str, str]) -> None:
        self._has_begun = True
        with suppress(ConnectionError):
            await self._begin(status, headers)

    async def write(self, data: bytes) -> None:
        with suppress(ConnectionError):
            await self._write(data)

    async def send(self, whole: Whole) -> None:
        await self.begin(whole.status, {"content-type": "application/json", **whole.headers})
        await self.write(whole.body)

    async def refuse(self, refused: Refused) -> None:
        if self._has_begun:
            await self.write(refused.event)
        else:
            await self.send(Whole(refused.body, refused.status, refused.headers))
