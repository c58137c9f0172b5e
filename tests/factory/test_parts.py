"""The gate, the board, quoting and settings, with no I/O; and what the package may import."""

import ast
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import tailrace.factory
from tailrace import ConfigError
from tailrace.factory import Check, Factory, GitHub, Pull, Review
from tailrace.factory.board import Board
from tailrace.factory.gate import Evidence, Gate
from tailrace.factory.text import headline, quoted

NOW = datetime(2030, 1, 1, tzinfo=UTC)
LATER = NOW + timedelta(days=1)
APPROVAL = Review("1", "colleague", "a", approves=True)
VETO = Review("2", "maintainer", "a", approves=False)
READY = Pull("open", "a", "main", checks=[Check("build", "passed")], reviews=[APPROVAL])
FOUND = Evidence(checked="a", reviewed="a")
GATE = Gate("main", 1, ("build",))


@pytest.mark.parametrize(
    ("pull", "evidence", "gate", "action"),
    [
        ({}, {}, {}, "merge"),
        ({"state": "merged"}, {}, {}, "merged"),
        ({"state": "closed"}, {}, {}, "rejected"),
        ({"base": "release"}, {}, {}, "rejected"),
        ({"head": "b", "reviews": [replace(APPROVAL, commit="b")]}, {}, {}, "examine"),
        ({}, {"checked": "b"}, {}, "examine"),
        ({}, {"reviewed": "b"}, {}, "examine"),
        ({}, {"checked": None, "reviewed": None}, {}, "examine"),
        ({"is_draft": True}, {}, {}, "wait"),
        ({"is_mergeable": False}, {}, {}, "wait"),
        ({"checks": []}, {}, {}, "wait"),
        ({"checks": [*READY.checks, Check("lint", "pending")]}, {}, {}, "wait"),
        ({"checks": [*READY.checks, Check("build", "failed")]}, {}, {}, "revise"),
        ({"checks": [Check("build", "failed")]}, {"heard": ("a ci build",)}, {}, "wait"),
        ({"checks": [Check("build", "failed")]}, {"heard": ("b ci build",)}, {}, "revise"),
        ({"reviews": []}, {}, {}, "wait"),
        ({"reviews": []}, {"confirmed": "a"}, {}, "wait"),
        ({"reviews": [replace(APPROVAL, commit="b")]}, {}, {}, "wait"),
        ({"reviews": [replace(APPROVAL, commit=None)]}, {}, {}, "wait"),
        ({"reviews": [APPROVAL, APPROVAL]}, {}, {"approvals": 2}, "wait"),
        ({"reviews": [APPROVAL, replace(APPROVAL, by="other")]}, {}, {"approvals": 2}, "merge"),
        ({"reviews": [APPROVAL, VETO]}, {}, {}, "revise"),
        ({"reviews": [APPROVAL, VETO]}, {"heard": ("review 2",)}, {}, "wait"),
        ({"reviews": [APPROVAL, replace(VETO, commit="b")]}, {}, {}, "wait"),
        ({}, {}, {"approvals": 0}, "rejected"),
        ({}, {"confirmed": "b"}, {"approvals": 0}, "rejected"),
        ({"reviews": []}, {"confirmed": "a"}, {"approvals": 0}, "merge"),
    ],
)
def test_the_gate(pull, evidence, gate, action):
    ruling = replace(GATE, **gate).rule(replace(READY, **pull), replace(FOUND, **evidence))
    assert ruling.action == action
    assert action != "merge" or ruling.commit == "a"


@given(st.lists(st.tuples(st.sampled_from("+-!"), st.integers(1, 4), st.integers(0, 100))))
def test_the_board_never_grants_an_issue_more_than_its_budget(moves):
    board, budget, billed = Board(), Decimal(10), dict.fromkeys(range(1, 5), 0)
    for turn, (move, issue, percent) in enumerate(moves):
        claim = board.account(issue).claim
        if move == "+" and not board.refusal(issue, str(turn), at_once=2):
            board = board.claimed(issue, str(turn), f"run{turn}", budget, LATER)
        elif move == "-" and claim:
            cost = round(claim.usd * percent / 100, 2)
            billed[issue] += cost
            board = board.released(claim, cost, answered=True)
            assert board.released(claim, cost, answered=True) == board
            assert board.refusal(issue, claim.labelling, at_once=9)
        elif move == "!":  # Each run spends all that it may, and is never heard of again.
            for lost in board.claims():
                billed[lost.issue] += lost.usd
            assert board.as_of(NOW) == board
            board = board.as_of(LATER)
            assert not board.claims()
        assert Board.model_validate_json(board.model_dump_json(exclude_defaults=True)) == board
        assert len(board.claims()) <= 2
        assert all(board.account(n).spent == billed[n] <= budget for n in billed)


def test_an_issue_that_is_reopened_after_a_merge_gets_a_new_branch():
    board = Board().claimed(7, "1", "run1", Decimal(1), LATER)
    board = board.released(board.held_by("run1"), Decimal(0), answered=True, merged=True)
    assert board.claimed(7, "2", "run2", Decimal(1), LATER).held_by("run2").branch.endswith("7-2")


MARKUP = ["`", "```", "~~~", "\n", "\r", "\0", "\u200b", " ", "@a", "![](x)", "<b>", "</pre>", "#1"]


@given(st.lists(st.sampled_from(MARKUP)).map("".join) | st.text())
@example("`" * 100_000)
def test_quoted_text_is_one_code_block_and_no_more(text):
    markdown = f"Before.\n\n{quoted(text)}\n\nAfter."
    paragraph = ["paragraph_open", "inline", "paragraph_close"]
    assert [each.type for each in MarkdownIt().parse(markdown)] == [*paragraph, "fence", *paragraph]
    assert len(markdown) < 25_000  # Two such, and the rest, fit in a pull request.


def test_a_title_is_one_short_line_that_refers_to_nothing():
    title = headline("Fixes #2, GH-3 and https://example.com/a/b/issues/4\n@all \u202e" + "x" * 999)
    assert not any(each in title for each in ("#", "GH-3", "/", "@", "\n", "\u202e"))
    assert len(title) == 200


@pytest.mark.parametrize(
    "options",
    [
        {"checks": "make test"},
        {"checks": []},
        {"approval": 0},
        {"approval": True},
        {"people": "maintainer"},
        {"label": "a,b"},
        {"budget": 5},
        {"max_turns": 0},
        {"at_once": 0},
        {"poll": -1},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match=f"Factory 'f': {min(options)}: "):
        Factory("f", GitHub("acme/shop"), **{"checks": ["make test"], **options})


@pytest.mark.parametrize(
    "make",
    [
        lambda: GitHub("shop"),
        lambda: GitHub("acme/.."),
        lambda: GitHub("acme/shop", merge_method="force"),
        lambda: Factory("f", GitHub("acme/shop", base="--force"), checks=["true"]),
    ],
)
def test_a_bad_repository_is_refused(make):
    with pytest.raises(ConfigError):
        make()


def test_the_factory_uses_only_the_public_kit():
    public = {"tailrace", "tailrace.egress", "tailrace.harness", "tailrace.sandbox"}
    sources = Path(tailrace.factory.__file__).parent.glob("*.py")
    used = set()
    for node in (node for path in sources for node in ast.walk(ast.parse(path.read_text()))):
        match node:
            case ast.Import(names):
                assert not any(each.name.startswith("tailrace") for each in names)
            case ast.ImportFrom(module, names, level):
                assert level == 0
                if module.startswith("tailrace") and not module.startswith("tailrace.factory"):
                    used.add(module)
                    assert module in public
                    assert {each.name for each in names} <= {*import_module(module).__all__}
            case ast.Attribute(value, name):
                assert name not in ("recorder", "open_proxy", "run_memory")
                assert name[0] != "_" or name.endswith("__") or ast.unparse(value) == "self"
    assert used == public
