"""`tailrace usage`."""

import csv
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Annotated

from cyclopts import Parameter
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace.client import Client
from tailrace.errors import RequestError
from tailrace_cli.commands.shared import Common, Flag
from tailrace_cli.commands.terminal import count, one_line, table
from tailrace_schemas.ledger import Spend, UsageReport


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Whose(Common):
    all_tenants: Flag = False
    """Every tenant's, with the operator's token."""

    def reader(self) -> Client:
        if self.all_tenants and self.tenant is not None:
            raise RequestError("Give --tenant or --all-tenants, not both.")
        return self.connect_as_operator() if self.all_tenants else self.connect()


ONE_TENANT = Whose()


async def usage(
    *,
    by: Annotated[list[str] | None, Parameter(consume_multiple=True, negative="")] = None,
    first: Annotated[date | None, Parameter(name="--from")] = None,
    last: Annotated[date | None, Parameter(name="--to")] = None,
    as_csv: Annotated[Flag, Parameter(name="--csv")] = False,
    whose: Whose = ONE_TENANT,
) -> None:
    """Show what was spent, and what is held for calls in flight.

    Args:
        by: A row for each tenant, user, agent, version, model, kind or day; give any of them.
        first: The first day (UTC), such as 2030-01-31.
        last: The last day, which is included.
        as_csv: Print CSV.
    """
    if as_csv and whose.json:
        raise RequestError("Give --csv or --json, not both.")
    groups = list(dict.fromkeys(" ".join(by or ()).replace(",", " ").split()))
    query = {
        "by": ",".join(groups),
        "from": first.isoformat() if first else None,
        "to": last.isoformat() if last else None,
    }
    async with whose.reader() as client:
        report = await client.request("GET", "/v1/usage", UsageReport, query=query)
    if as_csv:
        write_csv(report, groups)
    else:
        whose.show(report, lambda _: _summary(report, groups))


def write_csv(report: UsageReport, groups: Sequence[str]) -> None:
    # Quoted throughout, for spreadsheets that would otherwise split a cell at a semicolon.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow([*groups, *Spend.__struct_fields__])
    rows: Sequence[Spend] = report.rows if groups else [report]
    for row in rows:
        labels = (_inert(str(getattr(row, group))) for group in groups)
        writer.writerow([*labels, *(getattr(row, field) for field in Spend.__struct_fields__)])


def _inert(text: str) -> str:
    """A formula begins with a symbol, perhaps after spaces; an apostrophe makes it text."""
    text = one_line(text).plain
    return text if not text or text[0].isalnum() else f"'{text}"


def _summary(report: UsageReport, groups: Sequence[str]) -> RenderableType:
    estimated = f" (${report.estimated_usd} estimated)" if report.estimated_usd != "0.00" else ""
    total = Text(
        f"Spent ${report.spent_usd}{estimated} on {count(report.calls, 'call')}, "
        f"{report.input_tokens:,} tokens in and {report.output_tokens:,} out. "
        f"Held: ${report.held_usd}."
    )
    if not groups:
        return total
    headings = [*map(str.capitalize, groups), "Spent", "Calls", "Tokens in", "Tokens out"]
    rows = (
        [
            *(str(getattr(row, group)) or Text("(none)", "dim") for group in groups),
            f"${row.spent_usd}",
            *(f"{number:,}" for number in (row.calls, row.input_tokens, row.output_tokens)),
        ]
        for row in report.rows
    )
    return Group(table(headings, rows, empty="Nothing was spent."), "", total)
