"""One attempt at a delivery, and what the receiver's answer means."""

import re
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

import msgspec
from msgspec import structs

from tailrace.config import Settings
from tailrace.egress import EgressDenied, EgressPolicy, FetchFailed, Response, fetch
from tailrace.errors import ConfigError
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.secret_store import read_secret
from tailrace_gateway.deliveries import Outgoing
from tailrace_gateway.webhooks.standard import signed

_LONGEST_WAIT = 24 * 3600
_GITHUB_COOLS_IN = 60
_SLACK_ERROR = re.compile(r"[a-z_]{1,64}")
_SLACK_IS_BUSY = "ratelimited", "rate_limited"
_SLACK_MAY_HAVE_ACTED = "internal_error", "fatal_error", "service_unavailable", "request_timeout"
_MAYBE_POSTED = "It may have been posted: look before you resend it."


class Failure(NamedTuple):
    why: str
    is_final: bool = False
    wait: float = 0
    """The least that the receiver asks for."""
    in_doubt: bool = False
    """The receiver may have acted."""


async def attempt(
    settings: Settings, tenant: str, id: str, request: Outgoing, *, in_doubt: bool = False
) -> Failure | None:
    """None if it was delivered. `in_doubt` is what the attempt before came to."""
    if in_doubt and request.listed_at is not None:
        look = structs.replace(request, method="GET", url=request.listed_at, body=b"")
        listing = await _exchange(settings, tenant, id, look)
        if isinstance(listing, Failure):
            why = f"{_MAYBE_POSTED} {listing.why}"
            return listing._replace(why=why, in_doubt=True)
        if id.encode() in listing.body:
            return None
        if _has_more(listing, request.receiver):
            return Failure(_MAYBE_POSTED, is_final=True, in_doubt=True)
    answer = await _exchange(settings, tenant, id, request)
    return answer if isinstance(answer, Failure) else None


async def _exchange(
    settings: Settings, tenant: str, id: str, request: Outgoing
) -> Response | Failure:
    headers = {"content-type": "application/json", "user-agent": "tailrace"}
    headers |= {name.lower(): value for name, value in request.headers.items()}
    url = request.url
    try:
        if request.endpoint is not None:
            endpoint = settings.webhooks.endpoints.get(request.endpoint)
            if endpoint is None or endpoint.tenant != tenant:
                return Failure("Its endpoint is no longer configured.", is_final=True)
            secrets = [read_secret(settings, tenant, name) for name in endpoint.secrets]
            url, headers = endpoint.url, headers | signed(id, request.body, secrets)
        if secret := request.secret_header:
            value = read_secret(settings, tenant, secret.secret)
            headers[secret.name.lower()] = secret.prefix + value
        response = await fetch(
            EgressPolicy.of(settings, tenant),
            url,
            method=request.method,
            headers=headers,
            body=request.body,
            follow_redirects=False,
        )
    except EgressDenied as error:
        return Failure(error.message, is_final=True)
    except (FetchFailed, ConfigError) as error:
        return Failure(error.message, in_doubt=isinstance(error, FetchFailed))
    except ValueError:  # Its message may quote a credential.
        return Failure("A header holds a character that HTTP does not allow.", is_final=True)
    return _failure_in(response, request.receiver) or response


class _SlackAnswer(msgspec.Struct):
    ok: bool
    error: str = ""
    has_more: bool = False


def _has_more(listing: Response, receiver: str) -> bool:
    if receiver == "slack":
        return msgspec.json.decode(listing.body, type=_SlackAnswer).has_more
    return 'rel="next"' in listing.headers.get("Link", "")


def _failure_in(response: Response, receiver: str) -> Failure | None:
    """Never with the answer's text, which could quote the request."""
    status, wait = response.status, _wait_asked(response)
    why = f"The receiver answered {status}."
    if 200 <= status < 300:
        return _slack_failure(response.body, wait) if receiver == "slack" else None
    if receiver == "webhook":  # Any other mistake is for its owner to mend, while we retry.
        return Failure(why, is_final=status == 410, wait=wait)
    if receiver == "plane" and status == 409:
        return None  # An earlier attempt posted it.
    if receiver == "github" and status in (403, 429):
        if response.headers.get("X-RateLimit-Remaining") == "0":
            reset = response.headers.get("X-RateLimit-Reset", "")
            left = float(reset) - SYSTEM_CLOCK.now().timestamp() if reset.isdecimal() else 0
            return Failure(why, wait=max(wait, min(left, _LONGEST_WAIT)))
        if wait or b"rate limit" in response.body:
            return Failure(why, wait=wait or _GITHUB_COOLS_IN)
    return Failure(why, status < 500 and status not in (408, 429), wait, in_doubt=status >= 500)


def _slack_failure(body: bytes, wait: float) -> Failure | None:
    """Slack refuses with a 200."""
    try:
        answer = msgspec.json.decode(body, type=_SlackAnswer)
    except msgspec.DecodeError:
        return Failure("The answer is not Slack's.", in_doubt=True)
    if answer.ok:
        return None
    error = answer.error if _SLACK_ERROR.fullmatch(answer.error) else "with an error"
    in_doubt = error in _SLACK_MAY_HAVE_ACTED
    is_final = not in_doubt and error not in _SLACK_IS_BUSY
    return Failure(f"Slack answered {error}.", is_final, wait, in_doubt)


def _wait_asked(response: Response) -> float:
    asked, seconds = response.headers.get("Retry-After", "0"), 0.0
    with suppress(ValueError, TypeError, OverflowError):
        if asked.isdigit():
            seconds = float(asked)
        else:
            seconds = (parsedate_to_datetime(asked) - SYSTEM_CLOCK.now()).total_seconds()
    return min(seconds, _LONGEST_WAIT)
