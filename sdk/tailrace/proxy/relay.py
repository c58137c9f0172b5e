"""One request to the provider, passed to the client as it comes and read for its cost."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass

from aiohttp import web
from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from tailrace.models.dialect import Unfinished
from tailrace.models.failures import UNREADABLE, Complaint, failure, read_complaint
from tailrace.models.framing import server_sent_events
from tailrace.models.http_model import HttpModel
from tailrace.models.pricing import Metered
from tailrace.models.transport import Response
from tailrace.ports import CallFailed
from tailrace.proxy.refusals import Refused
from tailrace_schemas.conversation import Reply
from tailrace_schemas.errors import ErrorCode

_PASSED_BACK = "retry-after", "retry-after-ms", "x-should-retry"


class _Event(Struct):
    type: str | None = None
    choices: list[Raw] | None = None
    usage: Raw = Raw()


_EVENT = Decoder(_Event)


def refusal(refused: Refused) -> web.Response:
    headers = {"x-should-retry": "true" if refused.status >= 500 else "false"}
    body = encode(refused.body)
    return web.Response(
        body=body, status=refused.status, headers=headers, content_type="application/json"
    )


@dataclass(slots=True)
class Relay:
    model: HttpModel
    client: web.Request
    cap: int
    wants_usage: bool
    """Chat sends a stream's usage as a last chunk, which a client must have asked for."""
    response: web.StreamResponse | None = None

    async def send(
        self, body: bytes, headers: Mapping[str, str], *, stream: bool
    ) -> tuple[Reply, Metered | None]:
        """Or raise CallFailed. Either way, `response` is then what the client is to get."""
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
        refused = Refused(failed.message, 502)
        if self.response is None:
            self.response = refusal(refused)
        elif self.response.prepared:  # No SDK notices a stream that only stops.
            await self._pass_on("error", encode(refused.body).decode())
        raise failed

    def _whole(self, answer: Response) -> tuple[Reply, Metered | None]:
        text = answer.body.decode(errors="replace")
        if answer.status in (401, 403) or 300 <= answer.status < 400:
            # These tell of the deployment's own key and address, which are not for the client.
            message = f"The provider of {self.model.name} answered HTTP {answer.status}."
            self.response = refusal(Refused(message, 403))
        else:
            self.response = web.Response(
                text=self.model.transport.without_credentials(text),
                status=answer.status,
                headers={k: answer.headers[k] for k in _PASSED_BACK if k in answer.headers},
                content_type="application/json",
            )
        if answer.status != 200:
            raise self._failure(answer, answer.body, text)
        return self._read(answer, answer.body)

    async def _streamed(
        self, answer: Response, chunks: AsyncIterator[bytes]
    ) -> tuple[Reply, Metered | None]:
        self.response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            await self.response.prepare(self.client)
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
        assert self.response is not None
        lines = [f"event: {name}"] if name and name.isprintable() else []
        lines += (f"data: {line}" for line in data.split("\n"))
        if self.response.prepared:
            with suppress(ConnectionError):
                await self.response.write("\n".join([*lines, "", ""]).encode())

    def _read(self, answer: Response, body: bytes) -> tuple[Reply, Metered | None]:
        try:
            return self.model.dialect.read(body, self.cap, frozenset())
        except (Unfinished, *UNREADABLE) as error:
            raise self._failure(answer, body, f"The body is no reply. {error}") from None

    def _failure(self, answer: Response, body: bytes, otherwise: str) -> CallFailed:
        said = read_complaint(body) or Complaint(otherwise)
        message = self.model.transport.describe(f"answered HTTP {answer.status}", said.message)
        return failure(message, answer.status, answer.headers, said)
