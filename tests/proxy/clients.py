"""The official SDKs, each as a conversation of one function, and a run that lends them a model."""

from contextlib import asynccontextmanager

import anthropic
import openai

from tailrace import Program, step, tool
from tailrace.config import Settings
from tailrace.inprocess import MemoryJournal
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_openai import FakeOpenAI
from tests.support.fake_responses import FakeResponses

FAKES = [FakeAnthropic, FakeResponses, FakeOpenAI]
STATUS_ERRORS = anthropic.APIStatusError, openai.APIStatusError


@asynccontextmanager
async def client_of(access):
    api = access.models["smart"].api
    kind = anthropic.AsyncAnthropic if api == "anthropic" else openai.AsyncOpenAI
    url = access.url if api == "anthropic" else access.openai_url
    async with kind(base_url=url, api_key=access.token, max_retries=0, timeout=60) as sdk:
        yield Client(api, sdk)


class Client:
    def __init__(self, api, sdk):
        self.api, self.sdk, self.history = api, sdk, []

    async def say(self, content, *, stream=False, model="smart", **extra):
        messages = [*self.history, {"role": "user", "content": content}]
        ask = {"anthropic": self._messages, "openai-chat": self._chat}.get(
            self.api, self._responses
        )
        text = await ask(messages, stream, model=model, extra_body=extra)
        self.history = [*messages, {"role": "assistant", "content": text}]
        return text

    async def _messages(self, messages, stream, **asked):
        asked |= {"messages": messages, "max_tokens": 64_000}
        if not stream:
            return (await self.sdk.messages.create(**asked)).content[0].text
        async with self.sdk.messages.stream(**asked) as events:
            return await events.get_final_text()

    async def _responses(self, messages, stream, **asked):
        answer = await self.sdk.responses.create(input=messages, stream=stream, **asked)
        if not stream:
            return answer.output_text
        return "".join([e.delta async for e in answer if e.type == "response.output_text.delta"])

    async def _chat(self, messages, stream, **asked):
        answer = await self.sdk.chat.completions.create(messages=messages, stream=stream, **asked)
        if not stream:
            return answer.choices[0].message.content
        return "".join([chunk.choices[0].delta.content or "" async for chunk in answer])


def lending(work, **options):
    """A program whose one tool does `await work(client, access)`."""

    @tool(**{"effect": "idempotent", "timeout": 60} | options)
    async def foreign(ctx) -> str:
        async with ctx.model_proxy("smart") as access, client_of(access) as client:
            return str(await work(client, access))

    def steps(_):
        return (yield from step(foreign))

    return Program("foreign", steps, tools=[foreign])


class Run:
    """In library mode. It keeps the events, whether or not the run fails."""

    def __init__(self, fake, **config):
        self.settings = Settings(models={"smart": fake.config(**config)})
        self.events = []

    def record(self, event):
        self.events.append(event)

    def facts(self, kind):
        return [event.data for event in self.events if isinstance(event.data, kind)]

    async def __call__(self, program, input="Go.", **options):
        options |= {"settings": self.settings, "tracer": self, "journal": MemoryJournal()}
        return await program.run(input, **options)
