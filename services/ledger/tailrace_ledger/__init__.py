"""The ledger: budgets, holds, entries and reports."""
