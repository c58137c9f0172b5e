"""The ledger's reports and budgets, as calls on the bus."""

from tailrace.bus.calls import Method
from tailrace_schemas.ledger import (
    BudgetChange,
    BudgetKey,
    BudgetList,
    BudgetQuery,
    BudgetStatus,
    UsageQuery,
    UsageReport,
    Verification,
    VerifyQuery,
)
from tailrace_schemas.remembering_calls import Erase

USAGE = Method("ledger", "usage", UsageQuery, UsageReport, timeout=30)
LIST_BUDGETS = Method("ledger", "list_budgets", BudgetQuery, BudgetList, timeout=30)
SET_BUDGET = Method("ledger", "set_budget", BudgetChange, BudgetStatus, timeout=30)
REMOVE_BUDGET = Method("ledger", "remove_budget", BudgetKey, BudgetKey, timeout=30)
ERASE = Method("ledger", "erase", Erase, int, timeout=120)
VERIFY = Method("ledger", "verify", VerifyQuery, Verification, timeout=3600)
