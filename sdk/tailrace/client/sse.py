"""Reads server-sent events. aiohttp's own line reader caps a line, and is quadratic in its size."""


class SseParser:
    """Turns a stream's chunks into the data of each whole event. Lines end in LF or CRLF."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        *ends, rest = chunk.split(b"\n")
        events = []
        for end in ends:
            line = b"".join([*self._unfinished, end]).removesuffix(b"\r")
            self._unfinished.clear()
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        self._unfinished.append(rest)
        return events
