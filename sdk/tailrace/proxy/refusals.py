"""The proxy's own errors, in one body that both vendors' clients read."""

from typing import Any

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
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "code": kind, "message": str(self)}}


def unbounded(what: str) -> Refused:
    return Refused(f"The model proxy refuses {what[:200]}, whose cost it cannot bound.")


def revoked() -> Refused:
    return Refused("The token is wrong, or has been revoked.", 401)
