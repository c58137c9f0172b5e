"""A mistake in the pool's module stops the runner at once, and says what it is."""

import secrets

import pytest

from tailrace.config import Settings
from tailrace.errors import ConfigError
from tailrace_runner.app import load_agents

IMPORT = "from tailrace import Agent\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(source, pool="default"):
        app = f"agents_{secrets.token_hex(4)}"
        if source is not None:
            (tmp_path / f"{app}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return load_agents(Settings(app=app), pool)

    return load


def test_agents_are_found_by_their_own_names_once_each(load):
    assert list(load(IMPORT + "a = alias = Agent('first')\nb = Agent('second')")) == [
        "first",
        "second",
    ]


@pytest.mark.parametrize(
    "source, complaint",
    [
        (None, "names no module"),
        ("", "defines no Agent"),
        (IMPORT + "a, b = Agent('twin'), Agent('twin')", "are named 'twin'"),
        ("import not_installed", r"(?s)line 1.*No module named 'not_installed'"),
        ("\n1 / 0", r"(?s)line 2.*ZeroDivisionError"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_module_that_cannot_serve_is_explained(load, source, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(source)


def test_an_unknown_pool_lists_the_known_ones(load):
    with pytest.raises(ConfigError, match="The pools are: default"):
        load("", pool="billing")
