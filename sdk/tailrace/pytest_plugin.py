"""Fixtures, a marker and two options for pytest. None has any effect until a test asks for it.

pytest imports this wherever Tailrace is installed, so the kit is imported only inside fixtures.
"""

import re
import uuid
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tailrace.context import ToolContext
    from tailrace.testing import Cassette, Trace

_FORBID = "tailrace_forbid_network"
_ALLOW = "tailrace_allow_hosts"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tailrace")
    group.addoption(
        "--tailrace-record", action="store_true", help="Record cassettes, with real model calls."
    )
    group.addoption(
        "--tailrace-forbid-network", action="store_true", help="Fail a test that uses the network."
    )
    parser.addini(_FORBID, "Fail a test that uses the network.", type="bool", default=False)
    parser.addini(_ALLOW, "Addresses that tests may reach all the same.", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "forbid_network(*allow): fail if it uses the network")
    config.addinivalue_line("markers", "allow_network: it may use the network")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    config, marker = item.config, item.get_closest_marker("forbid_network")
    is_forbidden = marker or config.getoption(_FORBID) or config.getini(_FORBID)
    records = config.getoption("tailrace_record") and "tailrace_cassette" in getattr(
        item, "fixturenames", ()
    )
    if not is_forbidden or records or item.get_closest_marker("allow_network"):
        return (yield)
    from tailrace.testing import forbid_network

    with forbid_network(*config.getini(_ALLOW), *(marker.args if marker else ())):
        return (yield)


@pytest.fixture
def tailrace_tenant() -> str:
    """A tenant of the test's own, since library mode keeps business keys for the whole process."""
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def tool_context(tailrace_tenant: str) -> "Callable[..., ToolContext[Any]]":
    """`tool_context(deps, user=..., secrets=...)`: a ToolContext of the test's tenant."""
    from tailrace.testing import make_context

    return partial(make_context, tenant=tailrace_tenant)


@pytest.fixture
def tailrace_trace() -> "Trace":
    """Give it to a run as `tracer=`, and then assert on its tool calls."""
    from tailrace.testing import Trace

    return Trace()


@pytest.fixture
def tailrace_cassette(request: pytest.FixtureRequest) -> "Iterator[Cassette]":
    """Answers model calls from cassettes/MODULE/TEST.json. `--tailrace-record` writes that."""
    from tailrace.testing import Cassette

    test = request.node.nodeid.partition("::")[2]
    name = re.sub(r"[^\w.-]+", "_", test, flags=re.ASCII)[:100]
    if name != test:  # Two tests' parameters may differ only in what was replaced.
        name += f"{zlib.crc32(test.encode()):08x}"
    path = request.path.parent / "cassettes" / request.path.stem / f"{name}.json"
    with Cassette(path, record=request.config.getoption("tailrace_record")) as cassette:
        yield cassette
