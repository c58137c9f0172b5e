"""Guards: what is checked, and redacted, before text reaches a journal, a model or a result."""

from tailrace.guards.default import DefaultGuardrail

__all__ = ["DefaultGuardrail"]
