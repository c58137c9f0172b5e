"""`tailrace guard`."""

import json
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace.client import Client
from tailrace.config_loader import configured_settings
from tailrace.errors import RequestError
from tailrace.guards import scan as scan_text
from tailrace.guards.ner import RECOMMENDED_MODEL, name_finder
from tailrace_cli.commands.shared import Common, Flag, print_json
from tailrace_cli.commands.terminal import age, count, err, one_line, out, plain, table
from tailrace_schemas.checks import ScanFinding
from tailrace_schemas.policy import PolicyHistory, PolicyVersion

app = App(name="guard", help="Scan files, and manage guardrail policies.")
policy = App(name="policy", help="Show, set and roll back guardrail policies.")
app.command(policy)

_PATH = "/v1/guard/policy"
_LARGEST_FILE = 256 << 20


@app.command
def scan(
    files: Annotated[list[Path], Parameter(name="FILE", allow_leading_hyphen=True)],
    /,
    *,
    names: Flag = False,
    check: Flag = False,
    json: Flag = False,
) -> None:
    """List where files hold secrets and personal data, but not the values. It needs no server.

    Args:
        files: Text files; - for standard input.
        names: Find people and places too, even if guards.ner_model is not set.
        check: Exit with status 1 if anything is found.
        json: Print JSON.
    """
    model = configured_settings().guards.ner_model
    finder = name_finder(model or (RECOMMENDED_MODEL if names else None))
    reports = []
    for file in files:
        text = _read(file).decode(errors="replace")
        findings = scan_text(text, finder)
        reports.append({"file": str(file), "findings": findings})
        if not json:
            for line, column, finding in _placed(text, findings):
                out.print(one_line(f"{file}:{line}:{column}: {finding.type}"), soft_wrap=True)
    total = sum(len(report["findings"]) for report in reports)
    if json:
        print_json({"files": reports})
    else:
        err.print(f"{count(total, 'finding')} in {count(len(files), 'file')}.")
    if check and total:
        sys.exit(1)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Whose(Common):
    operator: Flag = False
    """The operator's policy instead: over every tenant, unless --tenant names one."""

    def client(self) -> Client:
        if self.tenant == "":  # An unset shell variable must not widen the scope.
            raise RequestError("--tenant cannot be empty.")
        if self.operator and self.tenant is None:
            return self.connect_as_operator()
        return self.connect(operator=self.operator)

    @property
    def query(self) -> dict[str, str]:
        return {"owner": "operator" if self.operator else "tenant"}


_THE_TENANTS = Whose()


@policy.command(sort_key=1)
async def show(*, whose: Whose = _THE_TENANTS) -> None:
    """Show the policy that was set here. Those in tailrace.toml apply as well."""
    async with whose.client() as client:
        found = await client.request("GET", _PATH, PolicyVersion, query=whose.query)
    whose.show(found, _in_full)


@policy.command(name="set", sort_key=2)
async def set_policy(
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)], /, *, whose: Whose = _THE_TENANTS
) -> None:
    """Put a policy in force, in place of the last.

    Args:
        file: The policy, in TOML or JSON; - for standard input.
    """
    draft = _document(file)
    async with whose.client() as client:
        stored = await client.request("PUT", _PATH, PolicyVersion, query=whose.query, body=draft)
    whose.show(stored, _heading)


@policy.command(sort_key=3)
async def history(
    *, limit: int = 20, before: int | None = None, whose: Whose = _THE_TENANTS
) -> None:
    """List the policy's versions, the newest first.

    Args:
        limit: At most this many, up to 100.
        before: Only those older than this version.
    """
    query = {**whose.query, "limit": limit, "before": before}
    async with whose.client() as client:
        found = await client.request("GET", f"{_PATH}/history", PolicyHistory, query=query)
    whose.show(found, _history_table)


@policy.command(sort_key=4)
async def rollback(version: int | None = None, /, *, whose: Whose = _THE_TENANTS) -> None:
    """Put an earlier version in force again, as a new version.

    Args:
        version: The one before the current, if not given.
    """
    async with whose.client() as client:
        stored = await client.request(
            "POST", f"{_PATH}/rollback", PolicyVersion, query=whose.query, body={"version": version}
        )
    whose.show(stored, _heading)


def _read(file: Path) -> bytes:
    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as stream:
            content = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise RequestError(f"{file} cannot be read: {error.strerror}.") from None
    if len(content) > _LARGEST_FILE:
        raise RequestError(f"{file} is larger than {_LARGEST_FILE >> 20} MiB. Split it.")
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise RequestError(f"{file} is UTF-16, in which nothing would be found. Save it as UTF-8.")
    return content


def _document(file: Path) -> Any:
    try:
        text = _read(file).decode("utf-8-sig")
        if not text.strip():
            raise RequestError(f"{file} is empty. To remove every rule, give it: rules = []")
        document = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{file} is neither valid TOML nor valid JSON: {error}") from None
    # What `show --json` prints can be edited and set again.
    return document["policy"] if {"policy", "version"} <= document.keys() else document


def _placed(text: str, findings: list[ScanFinding]) -> Iterator[tuple[int, int, ScanFinding]]:
    line, line_start, done = 1, 0, 0
    for finding in findings:
        line += text.count("\n", done, finding.start)
        line_start = text.rfind("\n", done, finding.start) + 1 or line_start
        done = finding.start
        yield line, finding.start - line_start + 1, finding


def _heading(found: PolicyVersion) -> Text:
    of_operator = f"the operator's policy for {found.tenant or 'every tenant'}"
    which = of_operator if found.owner == "operator" else f"{found.tenant}'s policy"
    if not found.version:
        return plain(f"No version of {which} has been set.")
    return plain(f"Version {found.version} of {which} is in force.")


def _in_full(found: PolicyVersion) -> RenderableType:
    document = plain(json.dumps(found.policy, indent=2, ensure_ascii=False))
    return Group(_heading(found), document) if found.version else _heading(found)


def _history_table(found: PolicyHistory) -> RenderableType:
    rows = (
        (
            str(each.version),
            age(each.created_at) if each.created_at else "",
            each.author,
            each.policy.get("autonomy", "default"),
            ", ".join(rule["name"] for rule in each.policy.get("rules", ())),
        )
        for each in found.versions
    )
    return table(("Version", "Age", "Set by", "Autonomy", "Rules"), rows, empty="No versions.")
