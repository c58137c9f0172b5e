"""The `[guards]` section, and a policy wherever one is given."""

from typing import Any, Self

from pydantic import model_validator

from tailrace.config.base import (
    AgentName,
    Count,
    Seconds,
    Section,
)
from tailrace_schemas import policy


class PolicyConfig(Section):
    """A guardrail policy. `tailrace_schemas.policy` has the shape of its rules."""

    autonomy: policy.Autonomy = "default"
    agent_autonomy: dict[AgentName, policy.Autonomy] = {}
    dry_run: bool = False
    rules: tuple[dict[str, Any], ...] = ()

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        self.parsed()
        return self

    def parsed(self) -> policy.Policy:
        from tailrace.guards.parsing import parse_policy  # Only a policy needs RE2.

        return parse_policy(policy.PolicyDraft(**dict(self)))


class GuardConfig(Section):
    max_input_bytes: Count = 1 << 20
    max_context_bytes: Count = 64 << 10
    max_tool_result_bytes: Count = 8 << 20
    max_output_bytes: Count = 512 << 10
    max_tool_arguments_bytes: Count = 1 << 20
    max_memory_write_bytes: Count = 1 << 20
    max_telemetry_bytes: Count = 8 << 20
    policy: PolicyConfig | None = None
    """For every tenant."""
    custom: dict[str, str] = {}
    """The `module:name` of each guard that a rule may use, by the name that rules know it by."""
    ner_model: str | None = None
    """A name on the Hugging Face Hub, or a folder. With it, people and places are found too."""
    timeout: Seconds = 2
    """For all the rules of one check."""
