"""The names, errors and types that users rely on."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tailrace
from tailrace import Agent, errors, tool
from tailrace_schemas.conversation import Usage
from tailrace_schemas.errors import ErrorCode, ErrorInfo
from tailrace_schemas.facts import RunResult, SideEffect
from tests.kit.probe import printed_by

ROOT = Path(__file__).parents[2]


def documented_parents():
    """Each error's parent, as the module's docstring draws them."""
    parents, path = {}, ["TailraceError"]
    for indent, name in re.findall(r"^(.*)── (\w+)", errors.__doc__, re.MULTILINE):
        path[len(indent) // 4 + 1 :] = [name]
        parents[name] = path[-2]
    return parents


def test_the_exports_are_the_kit_and_the_error_tree():
    kit = {"Agent", "Ask", "Budget", "Client", "Memory", "Result", "Tool", "ToolContext", "tool"}
    kit |= {"Discard", "Document", "Fragment", "Image", "Phrases", "Text", "second_opinions"}
    kit |= {"AgentRef", "Approval", "Decision", "Waiting", "ask_person", "scatter"}
    kit |= {"Program", "StepFailed", "Steps", "step", "together", "hand_off"}
    assert set(dir(tailrace)) == kit | {"TailraceError", *documented_parents()}
    assert [getattr(tailrace, name).__name__ for name in tailrace.__all__] == tailrace.__all__
    assert not hasattr(tailrace, "Agnet")


def test_the_error_tree_is_as_drawn():
    parents = documented_parents()
    assert {name: getattr(errors, name).__base__.__name__ for name in parents} == parents


@pytest.mark.parametrize("code", ErrorCode)
def test_every_code_has_an_error_which_survives_pickling(code):
    info, effects = ErrorInfo(code, "Why."), (SideEffect("refund", "done", "k"),)
    assert pickle.loads(pickle.dumps(errors.error_from(info))).info == info
    result = RunResult("run", "task", "failed", None, info, effects, None, Usage(), "0")
    ended = pickle.loads(pickle.dumps(errors.error_from(info, result)))
    assert ended.info == info
    assert code is ErrorCode.INVALID_INPUT or ended.effects == effects


def test_a_version_follows_the_prompt_and_the_schemas():
    def find(order: str): ...

    changes = [{}, {"instructions": "Hi."}, {"output": int}, {"input": int}, {"tools": [find]}]
    changes.append({"tools": [tool(find, effect="read")]})
    versions = [Agent("a", **change).spec.version for change in changes]
    assert len(set(versions)) == len(changes)
    assert Agent("a", tools=[find], max_steps=3).spec.version == versions[4]
    assert Agent("a", version="2").spec.version == "2"


def test_heavy_libraries_are_imported_only_when_used():
    program = """
        import sys
        heavy = {"aiohttp", "anthropic", "asyncpg", "nats", "openai", "pydantic", "re2"}
        import tailrace
        print(*heavy & sys.modules.keys())
        from tailrace import Agent, tool
        print(*heavy & sys.modules.keys())
    """
    assert printed_by(program) == ["", "pydantic"]


def test_a_command_that_only_talks_to_a_gateway_loads_neither_the_kit_nor_the_settings():
    program = """
        import os, sys
        from tailrace.client.task import encode_task
        from tailrace_cli.commands import approvals, run, runs, shared, usage
        os.environ.update(TAILRACE_URL="http://gateway.test", TAILRACE_TOKEN="token")
        shared.DEFAULTS.connect()
        encode_task("agent", {"text": "Hello."}, "1", {})
        print(*{"nats", "pydantic", "tailrace.agent", "tailrace.config"} & sys.modules.keys(), "-")
    """
    assert printed_by(program) == ["-"]


def test_a_users_code_type_checks():
    sample = Path(__file__).with_name("typed_sample.py")
    command = [sys.executable, "-m", "mypy", "--cache-dir=.mypy_cache/kit", str(sample)]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
