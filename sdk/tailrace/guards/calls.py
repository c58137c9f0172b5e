"""Scans and the management of policies, as calls on the bus."""

from tailrace.bus.calls import Method
from tailrace_schemas.checks import ScanReport, ScanRequest
from tailrace_schemas.policy import (
    HistoryQuery,
    PolicyChange,
    PolicyHistory,
    PolicyRollback,
    PolicyVersion,
)

SCAN_SECONDS = 25

SCAN = Method("guardrail", "scan", ScanRequest, ScanReport, timeout=SCAN_SECONDS + 5)
POLICY_HISTORY = Method("guardrail", "policy_history", HistoryQuery, PolicyHistory, timeout=30)
SET_POLICY = Method("guardrail", "set_policy", PolicyChange, PolicyVersion, timeout=30)
ROLL_BACK_POLICY = Method("guardrail", "roll_back", PolicyRollback, PolicyVersion, timeout=30)
