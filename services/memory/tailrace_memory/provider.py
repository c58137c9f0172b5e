"""Embeddings from OpenAI's /embeddings, or from a server that imitates it."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tailrace.config import EmbeddingConfig, ModelConfig, Price
from tailrace.door import screen
from tailrace.errors import ConfigError
from tailrace.memory.retrieval_ports import Vector
from tailrace.models.endpoint import Vendor, find_endpoint
from tailrace.models.failures import UNREADABLE, Complaint, failure, read_complaint
from tailrace.models.pricing import Rates
from tailrace.models.transport import Transport
from tailrace.ports import CallFailed, Guardrail
from tailrace.tasks import backoff
from tailrace_memory.metering import AGENT, Billed, Meter
from tailrace_schemas.errors import ErrorCode
from tailrace_schemas.retrieval_calls import Scope

_ATTEMPTS = 3
_LONGEST_PAUSE = 5.0
# No tokenizer makes more than a token of a byte. This covers the markers around each input.
_HIDDEN_TOKENS = 16

_Component = Annotated[float, Meta(ge=-1e9, le=1e9)]


class _Embedding(Struct):
    index: int
    embedding: Annotated[list[_Component], Meta(min_length=1, max_length=8192)]


class _Usage(Struct):
    prompt_tokens: Annotated[int, Meta(ge=0, le=2**32)] = 0
    total_tokens: Annotated[int, Meta(ge=0, le=2**32)] = 0


class _Answer(Struct):
    data: list[_Embedding]
    usage: _Usage | None = None


def _defaults(_: str, base_url: str | None) -> tuple[str, Mapping[str, object]]:
    url = base_url or os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1")
    return url, {"Content-Type": "application/json"}


_VENDOR = Vendor("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL", _defaults)


class ProviderEmbedder:
    batch_size = 64

    def __init__(self, config: EmbeddingConfig, meter: Meter, guardrail: Guardrail) -> None:
        assert config.price is not None
        self.name = config.model
        self._config = config
        self._meter = meter
        self._guardrail = guardrail
        self._rates = Rates.of(Price(input=config.price, output="0"))
        as_model = ModelConfig(
            api="openai-chat",
            model=config.model,
            base_url=config.base_url,
            api_key_env=config.api_key_env,
        )
        try:
            endpoint = find_endpoint("embeddings", as_model, _VENDOR, "embeddings")
        except ConfigError as error:
            raise ConfigError(error.message.replace("models.", "memory.", 1)) from None
        self._transport = Transport(config.model, endpoint)

    async def embed(self, texts: Sequence[str], payer: Scope) -> list[Vector]:
        bound = self._cost(sum(len(text.encode()) + _HIDDEN_TOKENS for text in texts))
        send = partial(self._send, texts)
        for attempt in count(1):
            try:
                if not bound:
                    return (await send()).answer
                return await self._meter.call(payer, self.name, bound, send)
            except CallFailed as error:
                hopeless = error.code is not ErrorCode.MODEL_UNAVAILABLE
                if hopeless or attempt == _ATTEMPTS or error.retry_after > _LONGEST_PAUSE:
                    raise
                await asyncio.sleep(max(error.retry_after, backoff(attempt, first=0.2, cap=2)))
        raise AssertionError

    async def embed_query(self, text: str, payer: Scope) -> Vector:
        """Documents were redacted when they were stored. A query is, before it leaves."""
        text, _ = await screen(self._guardrail, payer.tenant, AGENT, "tool_result", text)
        return (await self.embed([text], payer))[0]

    async def aclose(self) -> None:
        await self._transport.aclose()

    def _cost(self, tokens: int) -> int:
        return self._rates.bound(tokens, 0)

    async def _send(self, texts: Sequence[str]) -> Billed[list[Vector]]:
        body = {"model": self.name, "input": texts, "encoding_format": "float"}
        try:
            async with asyncio.timeout(self._config.timeout):
                response = await self._transport.post(msgspec.json.encode(body))
        except TimeoutError:
            raise CallFailed(
                self._transport.describe("did not answer", f"{self._config.timeout:g} s passed."),
                code=ErrorCode.MODEL_UNAVAILABLE,
                maybe_billed=True,
            ) from None
        if response.status == 200:
            try:
                return self._read(response.body, len(texts))
            except (*UNREADABLE, ValueError) as error:
                otherwise = f"The body is no list of embeddings. {error}"
        else:
            otherwise = response.body.decode(errors="replace")
        said = read_complaint(response.body) or Complaint(otherwise)
        message = self._transport.describe(f"answered HTTP {response.status}", said.message)
        raise failure(message, response.status, response.headers, said)

    def _read(self, body: bytes, expected: int) -> Billed[list[Vector]]:
        answer = msgspec.json.decode(body, type=_Answer)
        data = sorted(answer.data, key=lambda each: each.index)
        if [each.index for each in data] != list(range(expected)):
            raise ValueError(f"It does not have one for each of the {expected} inputs.")
        if not all(any(each.embedding) for each in data):
            raise ValueError("One of them is all zeros.")
        usage = answer.usage or _Usage()
        tokens = max(usage.prompt_tokens, usage.total_tokens)
        return Billed([each.embedding for each in data], tokens, self._cost(tokens))
