"""What a provider's error means: whether to try again, and whether it may have been billed."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import msgspec

from tailrace.ports import CallFailed
from tailrace_schemas.errors import ErrorCode

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""What decoding a server's JSON can raise."""

_QUOTA_KINDS = {
    "billing_error",
    "credit_balance_exhausted",
    "enforced_spend_limit_reached",
    "insufficient_quota",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "project_spend_limit_exceeded",
}
# Anthropic reports these two as an ordinary 400.
_QUOTA_WORDS = re.compile(r"credit balance is too low|reached your specified [\w ]{0,40}limits")
_OVERFLOW_WORDS = re.compile(r"(?i)(prompt|input) is too long|context (length|window|size|limit)")
_REJECTION_KINDS = {
    "authentication_error",
    "invalid_request_error",
    "not_found_error",
    "permission_error",
    "request_too_large",
}


@dataclass(frozen=True, slots=True)
class Complaint:
    """An error body, in any of the shapes that providers and compatible servers use."""

    message: str
    kinds: frozenset[str] = frozenset()
    """Its type and codes."""
    status: int | None = None
    """The HTTP status that the body itself states."""
    structured: bool = False
    """False for the page of a proxy or a load balancer."""


def read_complaint(body: bytes) -> Complaint | None:
    """The error object in a JSON body, if there is one."""
    try:
        document = msgspec.json.decode(body)
    except UNREADABLE:
        return None
    match document:
        case (
            {"error": dict(error)}
            | [{"error": dict(error)}, *_]
            | {"choices": [{"error": dict(error)}, *_]}
            | ({"object": "error"} as error)
        ):
            return _complaint(error)
        case {"error": str(message)} | {"detail": str(message)}:
            return Complaint(message, structured=True)
    return None


def _complaint(error: Mapping[str, Any]) -> Complaint:
    code, details = error.get("code"), error.get("details")
    kinds = [error.get("type"), code, details.get("error_code") if isinstance(details, dict) else 0]
    return Complaint(
        message=str(error.get("message") or "No reason was given."),
        kinds=frozenset(kind for kind in kinds if isinstance(kind, str)),
        status=code if isinstance(code, int) and 400 <= code < 600 else None,
        structured=True,
    )


def failure(message: str, status: int, headers: Mapping[str, str], said: Complaint) -> CallFailed:
    code, definite = (
        _classify(status, headers.get("x-should-retry"), said),
        _is_definite(status, said),
    )
    return CallFailed(
        message,
        code=code,
        maybe_billed=not definite,
        retry_after=_retry_after(headers),
        outage=code is ErrorCode.MODEL_UNAVAILABLE and definite and status in (429, 503, 529),
    )


def _classify(status: int, should_retry: str | None, said: Complaint) -> ErrorCode:
    if status < 300:  # The error came after the headers had gone out.
        status = said.status or (400 if said.kinds & _REJECTION_KINDS else 500)
    if status == 402 or said.kinds & _QUOTA_KINDS or _QUOTA_WORDS.search(said.message):
        return ErrorCode.MODEL_QUOTA
    if status in (400, 413, 422) and _OVERFLOW_WORDS.search(said.message):
        return ErrorCode.CONTEXT_OVERFLOW
    passing = status in (408, 409, 429) or status >= 500
    if should_retry == "true" or (passing and should_retry != "false"):
        return ErrorCode.MODEL_UNAVAILABLE
    return ErrorCode.MODEL_REJECTED


def _is_definite(status: int, said: Complaint) -> bool:
    """Whether the model never started. A timeout or a crash can come after it has finished."""
    turned_away = status == 529 or (status == 503 and said.structured)
    return turned_away or (300 <= status < 500 and status not in (408, 499))


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) / per_second
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    try:
        date = parsedate_tz(headers.get("retry-after", ""))
        return max(mktime_tz(date) - time.time(), 0.0) if date else 0.0
    except (ValueError, OverflowError):
        return 0.0
