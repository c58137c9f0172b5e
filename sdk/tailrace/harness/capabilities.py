"""The capability registry: what each harness can do, and how it stands on this machine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tailrace.harness.policy import Mode
from tailrace_schemas.routes import AdapterName, Availability, ModelClass, Permissions, TaskProfile


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    protocol: Literal["in-process", "stream-json", "jsonl", "acp"]
    modes: tuple[Mode, ...]
    structured_output: bool
    """It holds the model to a schema. Any harness can be asked for JSON, which is then checked."""
    streaming: bool
    permission_controls: tuple[Permissions, ...]
    """The profiles that it can be held to."""
    apis: tuple[str, ...]
    """Those of the models that it can call."""
    cost_class: Literal["low", "medium", "high"]
    """Of the prompt and tools that it adds to every call."""
    context_class: Literal["model", "compacting"]
    """Whether it goes on past its model's window."""

    @property
    def read_only(self) -> bool:
        return "read-only" in self.permission_controls


CAPABILITIES: dict[AdapterName, Capabilities] = {
    "native": Capabilities(
        protocol="in-process",
        modes=("one-shot", "agentic"),
        structured_output=True,
        streaming=False,
        permission_controls=("no-tools", "read-only", "workspace-write"),
        apis=("anthropic", "openai-responses", "openai-chat"),
        cost_class="low",
        context_class="compacting",
    ),
    "claude-code": Capabilities(
        protocol="stream-json",
        modes=("one-shot", "agentic"),
        structured_output=True,
        streaming=True,
        permission_controls=("no-tools", "read-only", "workspace-write"),
        apis=("anthropic",),
        cost_class="medium",
        context_class="compacting",
    ),
    "codex": Capabilities(
        protocol="jsonl",
        modes=("agentic",),
        structured_output=False,
        streaming=True,
        permission_controls=("read-only", "workspace-write"),
        apis=("openai-responses",),
        cost_class="high",
        context_class="compacting",
    ),
    "acp": Capabilities(
        protocol="acp",
        modes=("agentic",),
        structured_output=False,
        streaming=True,
        permission_controls=("read-only", "workspace-write"),
        apis=("anthropic", "openai-responses", "openai-chat"),
        cost_class="high",
        context_class="model",
    ),
}


@dataclass(frozen=True, slots=True)
class Harness:
    adapter: AdapterName
    availability: Availability
    detail: str
    """Its version, or what is wrong."""
    profiles: tuple[TaskProfile, ...] | None
    """None for all."""
    aliases: tuple[str, ...]
    """Those that it can call, and that have their keys."""
    models: Mapping[ModelClass, str]

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.adapter]


type Registry = Mapping[str, Harness]
