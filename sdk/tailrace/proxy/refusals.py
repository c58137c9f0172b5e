"""The proxy's own errors, in one body that both vendors' clients read."""

from msgspec.json import encode

EVENT_STREAM = "text/event-stream"
RETRY_HEADERS = "retry-after", "retry-after-ms", "x-should-retry"

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    502: "api_error",
    503: "api_error",
}


class Refused(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status

    @property
    def body(self) -> bytes:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"type": kind, "code": kind, "message": str(self)}
        return encode({"type": "error", "error": error})

    @property
    def headers(self) -> dict[str, str]:
        again = "true" if self.status >= 500 else "false"
        return {"content-type": "application/json", "x-should-retry": again}

    @property
    def event(self) -> bytes:
        """For an answer that has begun. No SDK notices a stream that only stops."""
        return b"event: error\ndata: %b\n\n" % self.body


def unbounded(what: str) -> Refused:
    return Refused(f"The model proxy refuses {what[:200]}, whose cost it cannot bound.")


def revoked() -> Refused:
    return Refused("The token is wrong, or has been revoked.", 401)
