"""The clouds' credentials, found and refreshed by their own libraries, off the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from tailrace.models.extras import needs_extra

_SECONDS = 30
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class NoCredentials(Exception):
    def __init__(self, detail: str, *, passing: bool) -> None:
        super().__init__(detail)
        self.passing = passing
        """The service that issues them did not answer."""


class Credentials:
    """Nothing is looked up before the first request."""

    def __init__(
        self,
        sign: Callable[[str, bytes], Mapping[str, str]],
        is_passing: Callable[[Exception], bool],
    ) -> None:
        self.secrets: deque[str] = deque(maxlen=4)
        """The latest tokens, which a server may echo in an error."""
        self._sign = sign
        self._is_passing = is_passing
        # One thread, so that calls share a refresh, and never queue behind the user's tools.
        self._thread = ThreadPoolExecutor(1, "tailrace-credentials")

    async def headers(self, url: str, body: bytes) -> Mapping[str, str]:
        try:
            async with asyncio.timeout(_SECONDS):
                headers = await asyncio.wrap_future(self._thread.submit(self._sign, url, body))
        except TimeoutError:
            raise NoCredentials(f"None came within {_SECONDS} s.", passing=True) from None
        except Exception as error:  # Each library lets out errors of several others.
            raise NoCredentials(str(error), passing=self._is_passing(error)) from None
        token = headers.get("x-amz-security-token") or headers["authorization"].rpartition(" ")[2]
        if token not in self.secrets:
            self.secrets.append(token)
        return headers


def aws(who: str, region: str) -> Credentials:
    with needs_extra("bedrock", who):
        from botocore import exceptions
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.session import Session

    session = cache(Session)

    def sign(url: str, body: bytes) -> Mapping[str, str]:
        found = session().get_credentials()
        if found is None:
            raise exceptions.NoCredentialsError
        request = AWSRequest("POST", url, {"content-type": "application/json"}, body)
        SigV4Auth(found.get_frozen_credentials(), "bedrock", region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}

    passing = (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.CredentialRetrievalError,
    )
    return Credentials(sign, lambda error: _is_from(error, *passing))


def google(who: str) -> Credentials:
    with needs_extra("vertex", who):
        from google.auth import default
        from google.auth.exceptions import TransportError
        from google.auth.transport.requests import Request

    @cache
    def found() -> Any:
        return default(scopes=[_GOOGLE_SCOPE])[0]

    def sign(url: str, body: bytes) -> Mapping[str, str]:
        credentials = found()
        if not credentials.valid:
            credentials.refresh(Request())
        headers = {"authorization": f"Bearer {credentials.token}"}
        if credentials.quota_project_id:
            headers["x-goog-user-project"] = credentials.quota_project_id
        return headers

    def is_passing(error: Exception) -> bool:
        return _is_from(error, TransportError) or getattr(error, "retryable", False)

    return Credentials(sign, is_passing)


def entra(who: str, scope: str) -> Credentials:
    with needs_extra("azure", who):
        from azure.core.exceptions import ServiceRequestError, ServiceResponseError
        from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    @cache
    def provider() -> Callable[[], str]:
        return get_bearer_token_provider(DefaultAzureCredential(), scope)

    return Credentials(
        lambda *_: {"authorization": f"Bearer {provider()()}"},
        lambda error: _is_from(error, ServiceRequestError, ServiceResponseError),
    )


def _is_from(error: Exception, *kinds: type[Exception]) -> bool:
    return isinstance(error, kinds) or isinstance(error.__cause__, kinds)
