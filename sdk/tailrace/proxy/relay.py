"""One request to the provider, passed to the client as it comes and read for its cost."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass

from msgspec import Raw, Struct
from msgspec.json import Decoder

from tailrace.models.dialect import Unfinished
from tailrace.models.failures import UNREADABLE, Complaint, failure, read_complaint
from tailrace.models.framing import server_sent_events
from tailrace.models.http_model import HttpModel
from tailrace.models.pricing import Metered
from tailrace.models.transport import Response
from tailrace.ports import CallFailed
from tailrace.proxy.exchange import Exchange, Whole
from tailrace.proxy.refusals import EVENT_STREAM, RETRY_HEADERS, Refused
from tailrace_schemas.conversation import Reply
from tailrace_schemas.errors import ErrorCode


class _Event(Struct):
    type: str | None = None
    choices: list[Raw] | None = None
    usage: Raw = Raw()


_EVENT = Decoder(_Event)


@dataclass(slots=True)
class Relay:
    model: HttpModel
    client: Exchange
    cap: int
    wants_usage: bool
    """Chat sends a stream's usage as a last chunk, which a client must have asked for."""
    rest: Whole | Refused | None = None
    """What the client is still to get, once the call is on the record."""

    async def send(
        self, body: bytes, headers: Mapping[str, str], *, stream: bool
    ) -> tuple[Reply, Metered | None]:
        """Or raise CallFailed."""
        transport = self.model.transport
        try:
            async with asyncio.timeout(self.model.timeout):
                if not stream:
                    return self._whole(await transport.post(body, headers))
                async with transport.stream(body, headers) as answer:
                    if answer.chunks is None:
                        return self._whole(answer)
                    return await self._streamed(answer, answer.chunks)
        except TimeoutError:
            message = f"{self.model.name} did not answer within {self.model.timeout:g} s."
            failed = CallFailed(message, code=ErrorCode.MODEL_UNAVAILABLE, maybe_billed=True)
        except CallFailed as error:
            failed = error
        self.rest = self.rest or Refused(failed.message, 502)
        raise failed

    def _whole(self, answer: Response) -> tuple[Reply, Metered | None]:
        text = answer.body.decode(errors="replace")
        if answer.status in (401, 403) or 300 <= answer.status < 400:
            # These tell of the deployment's own key and address, which are not for the client.
            message = f"The provider of {self.model.name} answered HTTP {answer.status}."
            self.rest = Refused(message, 403)
        else:
            self.rest = Whole(
                self.model.transport.without_credentials(text).encode(),
                answer.status,
                {name: answer.headers[name] for name in RETRY_HEADERS if name in answer.headers},
            )
        if answer.status != 200:
            raise self._failure(answer, answer.body, text)
        return self._read(answer, answer.body)

    async def _streamed(
        self, answer: Response, chunks: AsyncIterator[bytes]
    ) -> tuple[Reply, Metered | None]:
        await self.client.begin(200, {"content-type": EVENT_STREAM})
        assembler, event = self.model.dialect.assembler(), ""
        try:
            async with aclosing(server_sent_events(chunks)) as events:
                async for event in events:
                    await self._pass_event(event)
                    assembler.feed(event)
                    if assembler.complete:
                        break
            body = assembler.body()
        except (Unfinished, *UNREADABLE) as error:
            raise self._failure(
                answer, event.encode(), f"The stream is no reply. {error}"
            ) from None
        return self._read(answer, body)

    async def _pass_event(self, event: str) -> None:
        read = _Event() if event.strip() == "[DONE]" else _EVENT.decode(event)
        if self.wants_usage or read.choices != [] or not read.usage:
            await self._pass_on(read.type, self.model.transport.without_credentials(event))

    async def _pass_on(self, name: str | None, data: str) -> None:
        """A client that has left is still billed, so the stream is read on to learn how much."""
        lines = [f"event: {name}"] if name and name.isprintable() else []
        lines += (f"data: {line}" for line in data.split("\n"))
        await self.client.write("\n".join([*lines, "", ""]).encode())

    def _read(self, answer: Response, body: bytes) -> tuple[Reply, Metered | None]:
        try:
            return self.model.dialect.read(body, self.cap, frozenset())
        except (Unfinished, *UNREADABLE) as error:
            raise self._failure(answer, body, f"The body is no reply. {error}") from None

    def _failure(self, answer: Response, body: bytes, otherwise: str) -> CallFailed:
        said = read_complaint(body) or Complaint(otherwise)
        message = self.model.transport.describe(f"answered HTTP {answer.status}", said.message)
        return failure(message, answer.status, answer.headers, said)
