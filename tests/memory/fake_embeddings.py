"""OpenAI's /embeddings, as strict as the real one, with a bill of its own.

A vector counts its text's words, so texts that share words are near. `SYNONYMS` are near too,
which no keyword search can know. Nothing here imports Tailrace.
"""

import asyncio
import math
import re
import zlib

from aiohttp import web

KEY = "embedding-key-for-tests"
PRICE = "0.10"
NANOS_PER_TOKEN = 100
SYNONYMS = {"automobile": "car", "physician": "doctor"}


def vector_of(text, model="fake-small", dimension=256):
    vector = [0.001] * dimension
    for word in re.findall(r"\w+", text.lower()):
        vector[zlib.crc32(f"{model} {SYNONYMS.get(word, word)}".encode()) % dimension] += 1
    return vector


class FakeEmbeddings:
    def __init__(self):
        self.dimensions = {"fake-small": 256, "fake-large": 384}
        self.texts = []
        """Every input that was billed."""
        self.nanos = 0
        self.faults = []
        """For the next requests: an HTTP status, "drop", "short" or "no usage"."""
        self.allowed = math.inf
        """Requests past this many wait for `release`."""
        self.held = 0
        self._released = asyncio.Event()

    async def __aenter__(self):
        app = web.Application(client_max_size=8 << 20)
        app.router.add_post("/v1/embeddings", self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.base_url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        self.release()
        await self._runner.cleanup()

    def release(self):
        self.allowed = math.inf
        self._released.set()

    async def _handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return _error(401, "Incorrect API key provided.")
        if request.content_type != "application/json":
            return _error(415, "Send JSON.")
        body = await request.json()
        if mistake := self._mistake(body):
            return _error(400, mistake)
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return _error(fault, "Scripted failure.")
        texts, model = body["input"], body["model"]
        tokens = sum(map(_tokens, texts))
        self.texts += texts
        self.nanos += tokens * NANOS_PER_TOKEN
        if self.allowed <= 0:
            self.held += 1
            await self._released.wait()
        self.allowed -= 1
        if fault == "drop":
            request.transport.close()
        data = [
            {"index": index, "embedding": vector_of(text, model, self.dimensions[model])}
            for index, text in enumerate(texts)
        ]
        usage = {} if fault == "no usage" else {"usage": {"prompt_tokens": tokens}}
        return web.json_response({"data": data[fault == "short" :][::-1], **usage})

    def _mistake(self, body):
        texts = body.get("input")
        if unknown := body.keys() - {"model", "input", "encoding_format", "dimensions", "user"}:
            return f"Unrecognized request argument: {unknown}"
        if body.get("model") not in self.dimensions:
            return "The model does not exist."
        if not (isinstance(texts, list) and 0 < len(texts) <= 2048):
            return "'$.input' is invalid."
        if not all(isinstance(text, str) and 0 < _tokens(text) <= 8192 for text in texts):
            return "An input is empty, or passes the maximum context length."
        return "Too many tokens in one request." if sum(map(_tokens, texts)) > 300_000 else None


def _tokens(text):
    return math.ceil(len(text.encode()) / 4)


def _error(status, message):
    return web.json_response({"error": {"message": message, "type": "error"}}, status=status)
