"""Fetching from this test's own loopback servers. No socket is made for any other address."""

import asyncio
import gzip
import socket
import tracemalloc
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.abc import AbstractResolver
from aiohttp.test_utils import RawTestServer

from tailrace import Agent, tool
from tailrace.config import Settings
from tailrace.egress import EgressDenied, EgressPolicy, FetchFailed, fetch
from tailrace.models.scripted import call
from tests.kit.probe import Probe

HERE = "127.0.0.1"


class Network(AbstractResolver):
    """Two servers, made-up names for them, and sockets that can reach nothing else."""

    def __init__(self):
        self.names = {"a.test": [HERE], "b.test": [HERE]}
        self.ports, self.seen, self.dialled, self.looked_up = [], [], [], []
        self.payload = b""

    async def resolve(self, host, port=0, family=0):
        self.looked_up.append(host)
        common = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [{"host": address, **common} for address in self.names.get(host, [])]

    async def close(self):
        pass

    def open_socket(self, info):
        address, port = info[4][:2]
        self.dialled.append(address)
        if address != HERE or port not in self.ports:
            raise OSError("not one of this test's servers")
        return socket.socket()

    def url(self, path="/", host="a.test", server=0):
        return f"http://{host}:{self.ports[server]}{path}"

    async def fetch(self, url, egress=None, **options):
        settings = Settings(egress={"allow": ["a.test", "b.test"], **(egress or {})})
        policy = EgressPolicy.of(settings, "acme")
        return await fetch(policy, url, resolver=self, socket_factory=self.open_socket, **options)

    async def handle(self, request):
        self.seen.append((request.method, request.headers, await request.read()))
        if request.path == "/loop":
            return web.Response(status=302, headers={"Location": "/loop"})
        if request.path[1:].isdigit():
            headers = {"Location": request.query["to"], "Set-Cookie": "session=1"}
            return web.Response(status=int(request.path[1:]), headers=headers)
        if request.path == "/gzip":
            return web.Response(body=self.payload, headers={"Content-Encoding": "gzip"})
        if request.path in ("/endless", "/stall"):
            response = web.StreamResponse()
            await response.prepare(request)
            while request.path == "/endless":
                await response.write(bytes(65_536))
                await asyncio.sleep(0)
            await asyncio.Event().wait()
        return web.Response(text='{"said": "é"}', charset="latin-1")


@pytest.fixture
async def net():
    network = Network()
    async with AsyncExitStack() as servers:
        for _ in range(2):
            server = await servers.enter_async_context(RawTestServer(network.handle, host=HERE))
            network.ports.append(server.port)
        yield network


async def test_an_allowed_host_is_looked_up_once_and_answers(net):
    response = await net.fetch(net.url(), method="post", json={"a": 1})
    assert (response.status, response.text) == (200, '{"said": "é"}')
    assert (net.seen[0][0], net.seen[0][2], net.looked_up) == ("POST", b'{"a": 1}', ["a.test"])


@pytest.mark.parametrize("addresses", [[HERE], ["8.8.8.8", "10.0.0.1"], ["::ffff:169.254.0.1"]])
async def test_a_name_is_judged_by_every_address_that_it_has(net, addresses):
    net.names["inner.test"] = addresses
    with pytest.raises(EgressDenied, match=r"inner\.test is at a") as refusal:
        await net.fetch(net.url(host="inner.test"))
    assert net.dialled == []
    assert addresses[-1] not in str(refusal.value)


@pytest.mark.parametrize(
    "target", ["http://inner.test/", "//10.0.0.1/", "http://0x7f.1/", "file:///etc/passwd"]
)
async def test_each_redirect_is_judged(net, target):
    net.names["inner.test"] = ["10.0.0.1"]
    with pytest.raises(EgressDenied):
        await net.fetch(net.url(f"/302?to={target}"))
    assert net.dialled == [HERE]


async def test_a_name_that_changes_its_address_is_judged_again(net):
    async def rebinding(host, port=0, family=0):
        found = await Network.resolve(net, host, port, family)
        net.names[host] = ["169.254.0.1"]
        return found

    net.resolve = rebinding
    with pytest.raises(EgressDenied, match="link-local"):
        await net.fetch(net.url(f"/302?to={net.url(server=1)}"))
    assert net.dialled == [HERE]


async def test_a_denied_name_is_not_even_looked_up(net):
    with pytest.raises(EgressDenied, match=r"egress\.only"):
        await net.fetch(net.url(host="stolen-words.b.test"), {"only": ["a.test"]})
    assert net.looked_up == []


@pytest.mark.parametrize(
    ("where", "kept"), [({}, True), ({"host": "b.test"}, False), ({"server": 1}, False)]
)
async def test_credentials_stay_with_their_origin(net, where, kept):
    headers = {"Authorization": "Bearer k", "X-Api-Key": "k", "Accept": "text/plain"}
    await net.fetch(net.url(f"/302?to={net.url(**where)}"), headers=headers)
    sent = net.seen[1][1]
    assert ("Authorization" in sent, "X-Api-Key" in sent, "Cookie" in sent) == (kept, kept, False)
    assert sent["Accept"] == "text/plain"


async def test_a_body_is_repeated_only_to_its_own_origin(net):
    elsewhere, post = net.url(host="b.test"), {"method": "POST", "body": "token=k"}
    await net.fetch(net.url("/307?to=/"), **post)
    await net.fetch(net.url(f"/303?to={elsewhere}"), **post)
    with pytest.raises(EgressDenied, match="body to another origin"):
        await net.fetch(net.url(f"/307?to={elsewhere}"), **post)
    assert [(method, body) for method, _, body in net.seen[1::2]] == [
        ("POST", b"token=k"),
        ("GET", b""),
    ]


async def test_redirects_are_limited_or_left_to_the_caller(net):
    with pytest.raises(FetchFailed, match="more than 2 redirects"):
        await net.fetch(net.url("/loop"), {"max_redirects": 2})
    assert len(net.seen) == 3
    assert (await net.fetch(net.url("/loop"), follow_redirects=False)).status == 302


async def test_size_is_limited_before_and_after_decompression(net):
    limit = {"max_response_bytes": 100_000}
    net.payload = gzip.compress(bytes(100_000))
    assert len((await net.fetch(net.url("/gzip"), limit)).body) == 100_000
    net.payload = gzip.compress(bytes(64 << 20))
    tracemalloc.start()
    try:
        for path in "/gzip", "/endless":
            with pytest.raises(FetchFailed, match="more than 100,000 bytes"):
                await net.fetch(net.url(path), limit)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


async def test_failures_are_typed_and_do_not_quote_the_url(net):
    net.payload = b"not gzip"
    for url, egress, cause in [
        (net.url("/stall?hunter2"), {"timeout": 0.05}, r"egress\.timeout"),
        (net.url("/gzip?hunter2"), {}, "could not be fetched"),
        (net.url("/?hunter2", host="unknown.test"), {}, "DNS"),
        (net.url("/302?to=http://[hunter2"), {}, "not a URL"),
    ]:
        with pytest.raises(FetchFailed, match=cause) as failure:
            await net.fetch(url, egress)
        assert "hunter2" not in str(failure.value)


async def test_a_proxy_or_a_host_header_is_no_way_round(net, monkeypatch):
    for variable in "HTTP_PROXY", "http_proxy", "ALL_PROXY":
        monkeypatch.setenv(variable, net.url(host="b.test", server=1))
    await net.fetch(net.url())
    assert net.looked_up == ["a.test"]
    with pytest.raises(EgressDenied, match="Host header"):
        await net.fetch(net.url(), headers={"host": "b.test"})


async def test_a_tool_fetches_under_its_tenants_policy(net):
    @tool(effect="read", sends=True)
    async def browse(ctx) -> str:
        return (await ctx.fetch(net.url(host=HERE))).text

    settings, told = Settings(tenants={"acme": {"egress": {"allow": [HERE]}}}), {}
    for tenant in "acme", "globex":
        probe = Probe(call("browse"))
        await probe.run(Agent("a", tools=[browse]), tenant=tenant, settings=settings)
        [told[tenant]] = probe.told
    assert told["acme"] == '{"said": "é"}'
    assert "EgressDenied" in told["globex"]
    assert len(net.seen) == 1
