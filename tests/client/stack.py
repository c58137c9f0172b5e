"""One real `tailrace dev` for a module's tests."""

import pytest

from tests.support.deployment import Deployment

CONFIG = """
app = "tests.client.agents"
[tenants.acme]
[tenants.globex]
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("stack")).write(CONFIG) as deployment:
        deployment.dev()
        yield deployment
