"""nats-py's client, less the habits that would stop a service, lose its messages or slow it."""

import asyncio
import logging
import re
from typing import Any

import nats.errors
from nats.aio.client import PING_PROTO, Client
from nats.protocol.command import hpub_cmd, pub_cmd

log = logging.getLogger("tailrace.bus")

_HEADER_LINE = re.compile(rb"(?:\A|\r\n)[ \t]*+([!-9;-~]++)[ \t]*+:([^\r]*)")


class NatsClient(Client):
    @property
    def is_clustered(self) -> bool:
        return "cluster" in self._server_info

    async def _send_publish(
        self,
        subject: str,
        reply: str,
        payload: bytes,
        payload_size: int,
        headers: dict[str, str] | None,
    ) -> None:
        # The client takes longer over a header than over the rest of its message.
        if not subject:
            raise nats.errors.BadSubjectError
        if headers:
            await self._send_command(hpub_cmd(subject, reply, _header_block(headers), payload))
        else:
            await self._send_command(pub_cmd(subject, reply, payload))
        self.stats["out_msgs"] += 1
        self.stats["out_bytes"] += payload_size
        if self._flush_queue is not None and self._flush_queue.empty():
            await self._flush_pending()

    @staticmethod
    def _parse_header_lines(raw: bytes) -> dict[str, str]:
        # The client checks each character of a name in Python.
        lines = _HEADER_LINE.findall(raw)
        return {name.decode(): value.strip().decode(errors="replace") for name, value in lines}

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        # A tenant writes its tasks' headers, and an exception here would end the read loop.
        try:
            return await super()._process_headers(headers)
        except (ValueError, IndexError):
            return None

    async def _process_err(self, err_msg: str) -> None:
        # The client would close for good, and leave a service that is up and does nothing.
        if "permissions violation" in err_msg:
            await super()._process_err(err_msg)
        else:
            log.warning("NATS ended the connection: %s", err_msg)
            await self._process_op_err(nats.errors.Error(err_msg))

    async def _send_ping(self, future: asyncio.Future[Any] | None = None) -> None:
        # The client's ping overtakes what it has queued, so its flush and drain prove nothing.
        self._pongs.append(future or asyncio.Future())
        await self._send_command(PING_PROTO)
        await self._flush_pending()

    async def close(self) -> None:
        if not self.is_connected:
            # The client would write what it has queued to the dead socket, and fail half closed.
            self._pending, self._pending_data_size = [], 0
        await super().close()


def _header_block(headers: dict[str, str]) -> bytes:
    """The names are Tailrace's own. A value stays on its line, whoever wrote it."""
    block = "NATS/1.0\r\n"
    for name, value in headers.items():
        block += f"{name}: {value.replace('\r', ' ').replace('\n', ' ')}\r\n"
    return f"{block}\r\n".encode()
