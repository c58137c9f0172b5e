"""`tailrace new`."""

import ast
import builtins
import json
import keyword
import os
import re
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Literal

from cyclopts import App

from tailrace.config import Settings
from tailrace.config_loader import configured_settings
from tailrace.errors import ConfigError, Conflict, RequestError
from tailrace.project import FILE_NAME, find_config
from tailrace_cli.commands.terminal import Flag, out, plain, print_json

app = App(name="new", help="Write an agent or a tool, with a passing test.")

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")


@app.command(sort_key=1)
def agent(name: str, /, *, pool: str | None = None, json: Flag = False) -> None:
    """Write NAME_agent.py and its test, and import the agent in the pool's module.

    Args:
        name: The agent's name.
        pool: The pool that runs it; needed when there are several.
        json: Print JSON.
    """
    root, settings = _project()
    scaffold = _Scaffold(root, name, "agent", "agent", _model_of(settings))
    home = _pool_module(root, settings, pool)
    line = f"from {scaffold.module} import {scaffold.variable}  # noqa: F401"
    source = home and _with_import(home, line, scaffold.variable)
    written = scaffold.write()
    if home and source:
        home.write_bytes(source)
        notes = [f"Imported it in {home.relative_to(root)}."]
    else:
        notes = ["Add this line to the module that holds the pool's agents:", f"  {line}"]
    alias = _model_of(settings)
    if alias in settings.models and settings.models[alias].api == "scripted":
        notes.append(f"Its model, {alias}, is scripted: give it a real one, or extend the script.")
    _report(root, written, notes, as_json=json)


@app.command(sort_key=2)
def tool(name: str, /, *, effect: Literal["read", "write"] = "read", json: Flag = False) -> None:
    """Write NAME_tool.py and its test.

    Args:
        name: The tool's name.
        effect: A write comes with an authorize rule, a reconcile and a crash test.
        json: Print JSON.
    """
    root, _ = _project()
    scaffold = _Scaffold(root, name, "tool", effect)
    line = f"from {scaffold.module} import {scaffold.variable}"
    notes = ["Import it, and add it to an agent's `tools`:", f"  {line}"]
    _report(root, scaffold.write(), notes, as_json=json)


class _Scaffold:
    def __init__(self, root: Path, name: str, kind: str, template: str, model: str = "") -> None:
        if not _NAME.fullmatch(name):
            raise RequestError(
                f"{name[:80]!r} cannot be a name: start with a letter, and use at most 64 "
                "letters, digits, - and _."
            )
        self._root = root
        self.variable = name.lower().replace("-", "_")
        # With the suffix, a module called `email` or `calendar` hides none of Python's.
        self.module = f"{self.variable}_{kind}"
        templates = {
            f"{prefix}{self.module}.py": _template(f"{prefix}new_{template}.py")
            for prefix in ("", "test_")
        }
        values = {"name": name, "module": self.module, "model": json.dumps(model)}
        unnamed = (each.substitute(values, variable="_") for each in templates.values())
        taken = {*keyword.kwlist, *dir(builtins)}.union(*(_names(ast.parse(s)) for s in unnamed))
        if self.variable in taken or self.module.startswith("test"):
            raise RequestError(
                f"{self.variable} means something else to Python, to pytest or in the new files. "
                "Choose another name."
            )
        self._contents = {
            file: each.substitute(values, variable=self.variable)
            for file, each in templates.items()
        }

    def write(self) -> list[str]:
        if clashes := [name for name in self._contents if os.path.lexists(self._root / name)]:
            raise Conflict(f"{self._root} already has {', '.join(clashes)}. Nothing was written.")
        try:
            for name, content in self._contents.items():
                with (self._root / name).open("x", encoding="utf-8") as file:
                    file.write(content)
        except OSError as error:
            raise ConfigError(f"Cannot write {error.filename}: {error.strerror}.") from None
        return list(self._contents)


def _template(name: str) -> Template:
    return Template((files(__package__) / "starter" / f"{name}.template").read_text("utf-8"))


def _project() -> tuple[Path, Settings]:
    if (config := find_config()) is None:
        raise ConfigError(
            f"There is no {FILE_NAME} in {Path.cwd()} or above it. `tailrace init` makes a project."
        )
    return config.parent, configured_settings(config)


def _model_of(settings: Settings) -> str:
    return "smart" if "smart" in settings.models else next(iter(settings.models), "smart")


def _pool_module(root: Path, settings: Settings, pool: str | None) -> Path | None:
    """None unless it is a file of this project that can be changed."""
    pools = settings.all_pools
    if pool is None and len(pools) <= 1:
        pool = next(iter(pools), None)
    elif pool not in pools:
        raise RequestError(f"Give --pool one of: {', '.join(pools)}.")
    if pool is None:
        return None
    stem = pools[pool].app.replace(".", "/")
    places = (root / stem / "__init__.py", root / f"{stem}.py")
    return next((place for place in places if os.access(place, os.R_OK | os.W_OK)), None)


def _with_import(module: Path, line: str, variable: str) -> bytes:
    """The module's source, with the line after its opening imports and nothing else changed."""
    source = module.read_bytes()
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ConfigError(f"Mend {module} first. Line {error.lineno}: {error.msg}.") from None
    if variable in _names(tree):
        raise Conflict(f"{module} already uses the name {variable}. Choose another.")
    lines, end = source.splitlines(keepends=True), 0
    for place, statement in enumerate(tree.body):
        is_docstring = place == 0 and ast.get_docstring(tree) is not None
        if not (is_docstring or isinstance(statement, ast.Import | ast.ImportFrom)):
            break
        end = statement.end_lineno or end
    newline = b"\r\n" if b"\r\n" in source else b"\n"
    before, after = b"".join(lines[: end or None]), b"".join(lines[end:] if end else [])
    if before and not before.endswith(b"\n"):
        before += newline
    return before + line.encode() + newline + after


def _names(tree: ast.AST) -> set[str]:
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                found.add(name)
            case ast.alias(name=name, asname=given):
                found.add((given or name).partition(".")[0])
    return found


def _report(root: Path, written: list[str], notes: list[str], *, as_json: bool) -> None:
    if as_json:
        print_json({"directory": str(root), "files": written})
    else:
        lines = [f"Wrote {' and '.join(written)} in {root}", *notes, f"Try: pytest {written[1]}"]
        out.print(plain("\n".join(lines)), soft_wrap=True)
