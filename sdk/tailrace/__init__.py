"""Define agents, run them in process, or send them tasks in a deployment."""

from importlib import import_module
from typing import TYPE_CHECKING

from tailrace.errors import (
    AccessDenied,
    BudgetExceeded,
    ConfigError,
    Conflict,
    GuardBlocked,
    InvalidInput,
    InvalidOutput,
    LimitReached,
    ModelError,
    NotFound,
    OutcomeUnknown,
    RateLimited,
    RequestError,
    RunCancelled,
    RunError,
    StillRunning,
    TailraceError,
    ToolError,
    ToolFailed,
    ToolRetry,
    Unavailable,
)

if TYPE_CHECKING:
    from tailrace.agent import Agent
    from tailrace.approvals import Waiting, ask_person
    from tailrace.budget import Budget
    from tailrace.client import Client
    from tailrace.context import Ask, ToolContext
    from tailrace.delegates import AgentRef, scatter
    from tailrace.media import Document, Image
    from tailrace.memory.declaration import Memory
    from tailrace.outcome import Result
    from tailrace.program import Program
    from tailrace.prompts import Fragment
    from tailrace.rooms import hand_off
    from tailrace.steps import StepFailed, Steps, step, together
    from tailrace.streaming import Discard, Text
    from tailrace.tools import Tool, second_opinions, tool
    from tailrace_schemas.approvals import Approval, Decision
    from tailrace_schemas.phrases import Phrases
else:
    # Loaded on first use: the CLI and a product that only sends tasks need no Pydantic.
    _HOMES = {
        "Agent": "agent",
        "AgentRef": "delegates",
        "Approval": "approvals",
        "Ask": "context",
        "ask_person": "approvals",
        "Decision": "approvals",
        "scatter": "delegates",
        "Waiting": "approvals",
        "Budget": "budget",
        "Client": "client",
        "Discard": "streaming",
        "Document": "media",
        "Fragment": "prompts",
        "hand_off": "rooms",
        "Image": "media",
        "Memory": "memory.declaration",
        "Phrases": "agent",
        "Program": "program",
        "Result": "outcome",
        "step": "steps",
        "StepFailed": "steps",
        "Steps": "steps",
        "together": "steps",
        "Text": "streaming",
        "second_opinions": "tools",
        "Tool": "tools",
        "ToolContext": "context",
        "tool": "tools",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tailrace' has no attribute {name!r}")
        return getattr(import_module(f"tailrace.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AccessDenied",
    "Agent",
    "AgentRef",
    "Approval",
    "Ask",
    "Budget",
    "BudgetExceeded",
    "Client",
    "ConfigError",
    "Conflict",
    "Decision",
    "Discard",
    "Document",
    "Fragment",
    "GuardBlocked",
    "Image",
    "InvalidInput",
    "InvalidOutput",
    "LimitReached",
    "Memory",
    "ModelError",
    "NotFound",
    "OutcomeUnknown",
    "Phrases",
    "Program",
    "RateLimited",
    "RequestError",
    "Result",
    "RunCancelled",
    "RunError",
    "StepFailed",
    "Steps",
    "StillRunning",
    "TailraceError",
    "Text",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolFailed",
    "ToolRetry",
    "Unavailable",
    "Waiting",
    "ask_person",
    "hand_off",
    "scatter",
    "second_opinions",
    "step",
    "together",
    "tool",
]
