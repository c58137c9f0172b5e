"""Cassettes: a provider's real answers, recorded once without secrets and then played offline."""

import os
from collections.abc import Callable
from contextlib import ExitStack, aclosing
from os import PathLike
from pathlib import Path
from typing import Any, Self
from unittest import mock

import msgspec

from tailrace.config import ModelConfig, Settings
from tailrace.errors import ConfigError
from tailrace.guards.scrubbing import redact_secrets
from tailrace.models import build_model
from tailrace.models.http_model import HttpModel, _HttpCall
from tailrace.models.transport import Response, Transport
from tailrace.ports import CallFailed, Completion, Model
from tailrace.replay.comparing import where_they_differ
from tailrace.residents import Residents
from tailrace.scrubber import REDACTED, scrub
from tailrace_schemas.errors import ErrorCode

_NO_KEY = "TAILRACE_CASSETTE_KEY"
_AGAIN = "Record it with Cassette(path, record=True), or with pytest --tailrace-record."


class Exchange(msgspec.Struct, frozen=True):
    """No header is kept, and no address."""

    alias: str
    request: Any
    status: int
    response: Any
    """Parsed, or text if it is not JSON."""


class Cassette:
    """Inside `with`, each alias's requests are answered from the file; with `record`, saved to it.

    The provider's adapter builds and reads them as it would, so only the network is left out.
    """

    def __init__(self, path: str | PathLike[str], *, record: bool = False) -> None:
        self.path = Path(path)
        self.is_recording = record
        self._exchanges: list[Exchange] = []
        self._unplayed: dict[tuple[str, str], list[Exchange]] = {}
        self._models: dict[tuple[str, ModelConfig], Model] = {}
        self._leaving = ExitStack()

    def __enter__(self) -> Self:
        self._exchanges, self._unplayed = [] if self.is_recording else self._read(), {}
        for each in self._exchanges:
            self._unplayed.setdefault((each.alias, _text(each.request)), []).append(each)
        original = Residents.model

        def model(residents: Residents, alias: str, settings: Settings) -> Model:
            config = settings.models.get(alias)
            if config is None or config.api == "scripted":
                return original(residents, alias, settings)
            if (alias, config) not in self._models:
                self._models[alias, config] = self._build(alias, config)
            return self._models[alias, config]

        self._leaving.enter_context(mock.patch.object(Residents, "model", model))
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.close()
        if self.is_recording and self._exchanges:  # Even after a failure: they were paid for.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(msgspec.json.format(msgspec.json.encode(self._exchanges)) + b"\n")

    def _read(self) -> list[Exchange]:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=list[Exchange])
        except OSError as error:
            raise ConfigError(f"The cassette {self.path}: {error.strerror}. {_AGAIN}") from None
        except ValueError as error:
            raise ConfigError(f"{self.path} is not a cassette: {error}. {_AGAIN}") from None

    def _build(self, alias: str, config: ModelConfig) -> Model:
        if self.is_recording or config.cloud == "vertex":  # Vertex takes no key.
            real = build_model(alias, config)
        else:
            with mock.patch.dict(os.environ, {_NO_KEY: "no-key-is-needed-to-play"}):
                real = build_model(alias, config.model_copy(update={"api_key_env": _NO_KEY}))
        assert isinstance(real, HttpModel)
        return _TapedModel(real, self)

    def _save(self, exchange: Exchange) -> None:
        self._exchanges.append(exchange)

    def _play(self, alias: str, request: object) -> Exchange:
        """Equal requests get their answers in turn, and then the last one again."""
        if answers := self._unplayed.get((alias, asked := _text(request))):
            return answers.pop(0) if len(answers) > 1 else answers[0]
        others = (where_they_differ(text, asked) for each, text in self._unplayed if each == alias)
        nearest = min(others, key=lambda pair: sum(map(len, pair)), default=None)
        how = f"The nearest has {nearest[0][:300]} for {nearest[1][:300]}. " if nearest else ""
        message = f"The cassette {self.path} has no such request to {alias}. {how}{_AGAIN}"
        raise CallFailed(message, code=ErrorCode.MODEL_REJECTED, maybe_billed=False)


class _TapedModel(HttpModel):
    def __init__(self, real: HttpModel, cassette: Cassette) -> None:
        vars(self).update(vars(real))
        self._cassette = cassette

    async def complete(self, call: _HttpCall) -> Completion:
        body, without = call.body, call.run.without
        if self._cassette.is_recording:
            # A connection of its own, since a cassette may outlive an event loop.
            async with aclosing(Transport(self._alias, self._endpoint)) as transport:
                response = await transport.post(body)
            request, answer = self._cleaned(body), self._cleaned(response.body)
            self._cassette._save(Exchange(self._alias, request, response.status, answer))
        else:
            played = self._cassette._play(self._alias, self._cleaned(body))
            answer = played.response
            raw = answer.encode() if isinstance(answer, str) else msgspec.json.encode(answer)
            response = Response(played.status, {}, raw)
        return self._completion(call, without, response)

    async def stream(self, call: _HttpCall, on_text: Callable[[str], None]) -> Completion:
        """Asked for whole: a secret that is split over a stream's pieces could not be found."""
        completion = await self.complete(call)
        on_text(completion.reply.text)
        return completion

    def _cleaned(self, body: bytes) -> Any:
        credentials = self._endpoint.credentials
        own = [self._endpoint.key, *(credentials.secrets if credentials else ())]
        try:
            value = msgspec.json.decode(body)
        except ValueError:
            value = body.decode(errors="replace")
        return _without_secrets(value, [each for each in own if each and len(each) >= 8])


def _without_secrets(value: Any, own: list[str]) -> Any:
    match value:
        case dict():
            return {key: _without_secrets(each, own) for key, each in value.items()}
        case list():
            return [_without_secrets(each, own) for each in value]
        case str():
            for secret in own:
                value = value.replace(secret, REDACTED)
            return redact_secrets(scrub(value))
    return value


def _text(value: object) -> str:
    return msgspec.json.encode(value, order="sorted").decode()
