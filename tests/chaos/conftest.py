"""Each scenario has a short form for `make test`, and most have a full one for `make chaos`."""

import subprocess
from functools import partial

import pytest

from tests.chaos.stack import open_stack
from tests.support.deployment import REPOSITORY


@pytest.fixture
def stack_with(tmp_path, postgres_url):
    return partial(open_stack, tmp_path, postgres_url)


@pytest.fixture
def use_debian_nats(monkeypatch):
    def use(suite):
        fetch = [REPOSITORY / "scripts/debian-nats", suite]
        monkeypatch.setenv(
            "TAILRACE_NATS_SERVER", subprocess.check_output(fetch, text=True).strip()
        )

    return use
