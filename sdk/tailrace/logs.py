"""Keeping secrets and personal identifiers out of all that a service's process writes."""

import io
import json
import logging
import math
import sys
import threading
from datetime import UTC, datetime
from typing import Any, Literal, TextIO

from tailrace.guards import redact_for_telemetry, scan
from tailrace.scrubber import scrub
from tailrace.telemetry.place import here

LogFormat = Literal["text", "json"]

_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_PLAIN_RECORD = frozenset(vars(logging.makeLogRecord({})))
_CONTROL_CODES = [*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0), 0x2028, 0x2029]
# Text that is logged can neither drive a terminal nor pass for a line of its own.
_INERT = {code: ascii(chr(code))[1:-1] for code in _CONTROL_CODES} | {0x0A: "\n  "}

_LONGEST_FINDING = 4096

_make_record = logging.Logger.makeRecord


def redacted(text: str) -> str:
    # Known values first: a pattern may match only part of one, and so hide the rest from this.
    return redact_for_telemetry(scrub(text))


def clipped(text: str, most: int) -> str:
    """At most `most` characters, and no part of a key or an identifier: nothing could find that."""
    if len(text) <= most:
        return text
    found = scan(text[: most + _LONGEST_FINDING])
    return text[: min((each.start for each in found if each.start < most < each.end), default=most)]


def set_up_logging(level: str, style: LogFormat = "text") -> None:
    """Log to stderr, and redact every record, and all else that Python code prints."""
    redacted("")  # The scanners are built now, and not in the middle of a run.
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if style == "json" else _Formatter(_FORMAT))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    # uvloop says this whenever a connection that was upgraded to TLS ends, as NATS's are.
    logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))
    redact_records()
    sys.stdout, sys.stderr = RedactingStream(sys.stdout), RedactingStream(sys.stderr)


def announce(message: str) -> None:
    """Log a line that a supervisor waits for, whatever the level."""
    root = logging.getLogger()
    root.handle(root.makeRecord("tailrace", logging.INFO, "", 0, message, (), None))


def redact_records() -> None:
    """Redact each record as it is made, so that no handler, whoever adds it, sees the original."""
    # Not `setLogRecordFactory`, which is called before a record is given its `extra`.
    logging.Logger.makeRecord = _redacted_record  # type: ignore[method-assign]


def _redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
    record = _make_record(*arguments, **options)
    try:
        message = record.getMessage()
    except Exception as error:  # `logging` would print the arguments as they are.
        message = f"{_shown(record.msg)} ({type(error).__name__} in its arguments)"
    record.msg, record.args = redacted(message), ()
    if record.exc_info:
        record.exc_text = redacted(logging.Formatter().formatException(record.exc_info))
        record.exc_info = None
    if record.stack_info:
        record.stack_info = redacted(record.stack_info)
    for name in vars(record).keys() - _PLAIN_RECORD:
        shown = _shown(getattr(record, name))
        if (clean := redacted(shown)) != shown:
            setattr(record, name, clean)
    return record


def _shown(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).translate(_INERT)


class _JsonFormatter(logging.Formatter):
    """One object a line. It runs in the task that logs, and so knows that task's run."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "exception": record.exc_text,
            "stack": record.stack_info,
        }
        if (place := here.get()) is not None:
            line |= {"tenant": place.tenant, "run_id": place.run, "trace_id": place.trace_id}
            line["span_id"] = place.span.hex()
        given = {name: value for name, value in line.items() if value}
        extra = sorted(vars(record).keys() - _PLAIN_RECORD - line.keys())
        return json.dumps(given | {redacted(name): _plain(vars(record)[name]) for name in extra})


def _plain(value: object) -> object:
    """What was redacted is the value's text, so nothing else of it may be shown."""
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if value is None or is_number else _shown(value)


class RedactingStream(io.TextIOBase):
    """For prints, warnings and uncaught exceptions. It waits for the end of a line, or a flush."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._pending: list[str] = []
        self._writing = threading.RLock()

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # Libraries tell a text stream by this.
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        with self._writing:
            self._pending.append(text)
            if "\n" in text:
                self.flush()
        return len(text)

    def flush(self) -> None:
        with self._writing:
            text, self._pending = "".join(self._pending), []
            if text:
                self._stream.write(redacted(text))
                self._stream.flush()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def writable(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
