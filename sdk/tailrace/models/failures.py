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
# Anthropic reports the first two as an ordinary 400, and Gemini the others as an ordinary 429.
_QUOTA_WORDS = re.compile(
    r"credit balance is too low|reached your specified [\w ]{0,40}limits"
    r"|credits are depleted|exceeded its [\w ]{0,20}spending cap"
)
_OVERFLOW_KINDS = {"context_length_exceeded", "exceed_context_size_error", "request_too_large"}
_OVERFLOW_WORDS = re.compile(
    r"(?i)(prompt|input) (is )?too long|maximum (context|model|prompt) length"
    r"|exceed(s|ed)? [\w' ]{0,30}context (length|window|size|limit)"
    r"|input token count.{0,20} exceeds|exceeded model token limit|`inputs` tokens \+"
)
# For an error inside a 200, which has no status of its own.
_REJECTION_KIND = re.compile(
    r"(authentication|not_found|permission)_error|validationException|invalid_.*"
    r"|(.*_)?image_.*|.*_policy(_violation)?|data_residency_mismatch"
)
_MAX_MESSAGE = 4096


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
    retry_after: float = 0.0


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
            | {"response": {"error": dict(error)}}
            | ({"object": "error"} | {"message": str()} as error)
        ):
            return _complaint(error)
        case {"error": str(message)} | {"detail": str(message)}:
            return Complaint(message, structured=True)
    return None


def _complaint(error: Mapping[str, Any]) -> Complaint:
    code, details = error.get("code"), error.get("details")
    kinds, retry_after = [error.get("type"), code], 0.0
    for detail in details if isinstance(details, list) else [details]:
        match detail:
            case {"error_code": kind}:
                kinds.append(kind)
            case {"retryDelay": str(delay)}:
                retry_after = _seconds(delay.removesuffix("s")) or 0.0
            # Gemini words its limits for a minute and for a day alike.
            case {"violations": list(violations)} if "PerDay" in str(violations):
                kinds.append("insufficient_quota")
    status = code or error.get("status_code")
    return Complaint(
        message=str(error.get("message") or "No reason was given."),
        kinds=frozenset(kind[:100] for kind in kinds if isinstance(kind, str)),
        status=status if isinstance(status, int) and 400 <= status < 600 else None,
        structured=True,
        retry_after=retry_after,
    )


def failure(message: str, status: int, headers: Mapping[str, str], said: Complaint) -> CallFailed:
    code = _classify(status, headers.get("x-should-retry"), said)
    definite = _is_definite(status, said)
    return CallFailed(
        message,
        code=code,
        maybe_billed=not definite,
        retry_after=_retry_after(headers) or said.retry_after,
        outage=code is ErrorCode.MODEL_UNAVAILABLE and definite and status in (429, 503, 529),
    )


def _classify(status: int, should_retry: str | None, said: Complaint) -> ErrorCode:
    words = said.message[:_MAX_MESSAGE]
    if status < 300:  # The error came after the headers had gone out.
        rejected = any(map(_REJECTION_KIND.fullmatch, said.kinds))
        status = said.status or (
            400 if rejected and "rate_limit_exceeded" not in said.kinds else 500
        )
    if status == 402 or said.kinds & _QUOTA_KINDS or _QUOTA_WORDS.search(words):
        return ErrorCode.MODEL_QUOTA
    too_long = status == 413 or (status in (400, 422) and _OVERFLOW_WORDS.search(words))
    if too_long or said.kinds & _OVERFLOW_KINDS:
        return ErrorCode.CONTEXT_OVERFLOW
    if "content_filter" in said.kinds:
        return ErrorCode.MODEL_REFUSED
    passing = status in (408, 409, 429) or status >= 500
    if should_retry == "true" or (passing and should_retry != "false"):
        return ErrorCode.MODEL_UNAVAILABLE
    return ErrorCode.MODEL_REJECTED


def _is_definite(status: int, said: Complaint) -> bool:
    """Whether the model never started. A timeout or a crash can come after it has finished."""
    turned_away = status == 529 or (status == 503 and said.structured)
    return turned_away or (300 <= status < 500 and status not in (408, 424, 499))


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if (amount := _seconds(headers.get(name, ""))) is not None:
            return amount / per_second
    try:
        date = parsedate_tz(headers.get("retry-after", ""))
        return max(mktime_tz(date) - time.time(), 0.0) if date else 0.0
    except (ValueError, OverflowError):
        return 0.0


def _seconds(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None
