"""The same APIs as the clouds serve them: other addresses, credentials and envelopes."""

import base64
import hmac
import json
import re
import struct
import zlib
from functools import cache
from hashlib import sha256
from urllib.parse import quote, unquote

from aiohttp import web

from tests.support.fake_anthropic import OPTIONS, REQUIRED, FakeAnthropic, generation
from tests.support.fake_gemini import FakeGemini
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_provider import require, require_keys
from tests.support.fake_responses import FakeResponses

AWS = {
    "AWS_ACCESS_KEY_ID": "AKIDFAKE",
    "AWS_SECRET_ACCESS_KEY": "fake-secret",
    "AWS_SESSION_TOKEN": "fake-session-token",
}
AZURE_KEY = "fake-azure-key"

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=AKIDFAKE/(\d{8}/eu-west-1/bedrock/aws4_request), "
    r"SignedHeaders=(\S*host\S*), Signature=(\w+)"
)


class FakeBedrock(FakeAnthropic):
    path = "/model/{model}/{method:invoke|invoke-with-response-stream}"
    stream_type = "application/vnd.amazon.eventstream"
    too_long = "Input is too long for requested model."

    def config(self, **changes):
        return super().config(**{"cloud": "bedrock", "region": "eu-west-1"} | changes)

    def environment(self, folder):
        return AWS

    def authenticate(self, received):
        if self.api_key:
            return super().authenticate(received)
        headers = received.headers
        found = _AUTHORIZATION.fullmatch(headers.get("authorization", ""))
        require(found, "Missing Authentication Token", 403)
        scope, names, signature = found.groups()
        signed = "".join(f"{name}:{headers[name]}\n" for name in names.split(";"))
        path, digest = quote(received.path, safe="/~"), sha256(received.raw).hexdigest()
        canonical = "\n".join(["POST", path, "", signed, names, digest])
        hashed = sha256(canonical.encode()).hexdigest()
        key = f"AWS4{AWS['AWS_SECRET_ACCESS_KEY']}".encode()
        for step in (
            *scope.split("/"),
            f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n{hashed}",
        ):
            key = hmac.digest(key, step.encode(), "sha256")
        return require(signature == key.hex(), f"The signature does not match: {canonical}", 403)

    def wants_stream(self, received):
        return received.path.endswith("stream")

    def read_envelope(self, received):
        require_keys(received.body, ("anthropic_version", *REQUIRED), OPTIONS)
        model = unquote(received.path.split("/")[2])
        newer = (generation(model) or (0, 0)) >= (4, 7)
        version = received.body["anthropic_version"]
        require(newer or version == "bedrock-2023-05-31", f"Invalid API version: {version}")
        return model

    def frame(self, event):
        payload = {"bytes": base64.b64encode(json.dumps(event).encode()).decode(), "p": "abcd"}
        return aws_frame({":message-type": "event", ":event-type": "chunk"}, payload)

    def frame_error(self, error):
        kinds = {400: "validationException", 429: "throttlingException"}
        kind = kinds.get(error.status, "internalServerException")
        headers = {":message-type": "exception", ":exception-type": kind}
        return aws_frame(headers, self.write_error(error))

    def write_error(self, error):
        return {"message": error.message}


def aws_frame(headers, payload):
    packed = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in (headers | {":content-type": "application/json"}).items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(packed) + len(body), len(packed))
    frame = prelude + zlib.crc32(prelude).to_bytes(4) + packed + body
    return frame + zlib.crc32(frame).to_bytes(4)


class OnVertex:
    """It also stands in for Google's token service, which a service account's file names."""

    token_seconds = 3600

    def __init__(self, script, **options):
        super().__init__(script, **options)
        self.tokens = []

    def config(self, **changes):
        return super().config(
            **{"cloud": "vertex", "region": "us-east5", "project": "p1"} | changes
        )

    def environment(self, folder):
        account = {
            "type": "service_account",
            "project_id": "p1",
            "client_email": "agent@example.com",
            "private_key": _private_key(),
            "token_uri": f"{self.base_url}/token",
        }
        (path := folder / f"account-{self.port}.json").write_text(json.dumps(account))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(path)}

    def add_routes(self, router):
        super().add_routes(router)
        router.add_post("/token", self._issue)

    async def _issue(self, request):
        assert (await request.post())["grant_type"].endswith("jwt-bearer")
        self.tokens.append(f"fake-token-{len(self.tokens)}")
        return web.json_response(
            {"access_token": self.tokens[-1], "expires_in": self.token_seconds}
        )

    def authenticate(self, received):
        given = received.headers.get("authorization", "").removeprefix("Bearer ")
        require(given in self.tokens, f"Invalid credentials: {given}", 401)


@cache
def _private_key():
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


_MODELS = "projects/p1/locations/us-east5/publishers"


class FakeVertexAnthropic(OnVertex, FakeAnthropic):
    path = f"/v1/{_MODELS}/anthropic/models/{{model}}:{{method:rawPredict|streamRawPredict}}"

    def read_envelope(self, received):
        require_keys(received.body, ("anthropic_version", *REQUIRED), (*OPTIONS, "stream"))
        streamed = received.path.endswith("streamRawPredict")
        require(streamed == self.wants_stream(received), "The method and `stream` disagree.")
        return received.path.rpartition("/")[2]


class FakeVertexGemini(OnVertex, FakeGemini):
    path = FakeGemini.path.replace("/{version:v1|v1beta}/", f"/v1beta1/{_MODELS}/google/")


class OnAzure:
    """It takes AZURE_KEY, or `api_key` as a key or as an Entra token."""

    prefix = ""
    cloud = "azure"
    key_variable = "AZURE_OPENAI_API_KEY"

    def config(self, **changes):
        return super().config(**{"cloud": self.cloud} | changes)

    def environment(self, folder):
        return {} if self.api_key else {self.key_variable: AZURE_KEY}

    def authenticate(self, received):
        headers = received.headers
        given = headers.get("api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        require(given == (self.api_key or AZURE_KEY), f"Incorrect API key: {given}", 401)
        dated = "/openai/" in received.path and "/v1/" not in received.path
        require(dated == ("api-version=" in received.path), "Resource not found", 404)


class FakeFoundry(OnAzure, FakeAnthropic):
    path = "/anthropic/v1/messages"
    cloud = "foundry"
    key_variable = "ANTHROPIC_FOUNDRY_API_KEY"


class FakeAzureChat(OnAzure, FakeOpenAI):
    path = "/openai/{route:v1|deployments/[^/]+}/chat/completions"

    def __init__(self, script, *, caps="max_completion_tokens", **options):
        super().__init__(script, caps=caps, **options)


class FakeAzureResponses(OnAzure, FakeResponses):
    path = "/openai/{route:(v1/)?}responses"
