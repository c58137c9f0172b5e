"""One attempt at a delivery, and what the receiver's answer means."""

from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from tailrace.config import Settings
from tailrace.egress import EgressDenied, EgressPolicy, FetchFailed, Response, fetch
from tailrace.errors import ConfigError
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.secret_store import read_secret
from tailrace_gateway.deliveries import Outgoing

_LONGEST_WAIT = 24 * 3600


class Failure(NamedTuple):
    why: str
    is_final: bool = False
    wait: float = 0
    """The least that the receiver asks for."""


async def attempt(settings: Settings, tenant: str, id: str, request: Outgoing) -> Failure | None:
    """None if it was delivered."""
    headers = {"content-type": "application/json", "user-agent": "tailrace"}
    headers |= {name.lower(): value for name, value in request.headers.items()}
    try:
        if secret := request.secret_header:
            value = read_secret(settings, tenant, secret.secret)
            headers[secret.name.lower()] = secret.prefix + value
        response = await fetch(
            EgressPolicy.of(settings, tenant),
            request.url,
            method=request.method,
            headers=headers,
            body=request.body,
            follow_redirects=False,
        )
    except EgressDenied as error:
        return Failure(error.message, is_final=True)
    except (FetchFailed, ConfigError) as error:
        return Failure(error.message)
    except ValueError:  # Its message may quote a credential.
        return Failure("A header holds a character that HTTP does not allow.", is_final=True)
    if 200 <= response.status < 300:
        return None
    why = f"The receiver answered {response.status}."
    return Failure(why, is_final=response.status == 410, wait=_wait_asked(response))


def _wait_asked(response: Response) -> float:
    asked, seconds = response.headers.get("Retry-After", "0"), 0.0
    with suppress(ValueError, TypeError, OverflowError):
        if asked.isdigit():
            seconds = float(asked)
        else:
            seconds = (parsedate_to_datetime(asked) - SYSTEM_CLOCK.now()).total_seconds()
    return min(seconds, _LONGEST_WAIT)
