"""Each scenario has a short form for `make test`, and most have a full one for `make chaos`."""

from functools import partial

import pytest

from tests.chaos.stack import open_stack
from tests.support import cluster


@pytest.fixture
def stack_with(tmp_path, postgres_url):
    return partial(open_stack, tmp_path, postgres_url)


@pytest.fixture
def use_debian_nats(monkeypatch):
    return partial(cluster.use_debian_nats, monkeypatch)
