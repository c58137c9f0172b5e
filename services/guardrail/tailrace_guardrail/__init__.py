"""The guardrail: verdicts on what enters and leaves a run."""
