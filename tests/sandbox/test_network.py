import asyncio
import json

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tailrace.config.sandbox import SandboxConfig
from tailrace.errors import ConfigError
from tailrace.sandbox import SERVICE_URL, Service, link
from tailrace.sandbox.contract import PROXY_PORT, SERVICE_PORT
from tests.sandbox.places import web_server


async def statuses(box, port, requests, **options):
    finished = await box.python(
        f"""
import json, socket
def status(request):
    with socket.create_connection(("127.0.0.1", {port})) as client:
        client.sendall(request.encode())
        return int(client.makefile("rb").read().split()[1])
print(json.dumps([status(request) for request in {requests!r}]))""",
        **options,
    )
    return json.loads(finished.stdout), finished.exit.refused


def get(target, headers=""):
    return f"GET {target} HTTP/1.1\r\nHost: elsewhere\r\n{headers}\r\n"


async def test_only_the_services_own_paths_are_reached(local, server):
    port, seen = await server()
    cases = {
        get("/proxy/v1/messages?beta=true", "X-Forwarded-For: x\r\nX-Api-Key: k\r\n"): 200,
        get("/ping") + get("/admin"): 200,
        get("/admin"): 403,
        get("/ping/more"): 403,
        get("/proxyish"): 403,
        get("/proxy/../admin"): 403,
        get("/proxy/%2e%2e/admin"): 403,
        get("/proxy//admin"): 403,
        get(f"http://127.0.0.1:{port}/admin"): 403,
        "CONNECT /ping HTTP/1.1\r\nHost: a\r\n\r\n": 403,
        get("/ping", "Content-Length: 4\r\nTransfer-Encoding: chunked\r\n"): 400,
        "nonsense\r\n\r\n": 400,
    }
    service = Service(f"http://127.0.0.1:{port}", ["/proxy/", "/ping"])
    found, _ = await statuses(local, SERVICE_PORT, list(cases), service=service)
    assert found == list(cases.values())
    assert [request.path_qs for request in seen] == ["/proxy/v1/messages?beta=true", "/ping"]
    assert {name.lower(): value for name, value in seen[0].headers.items()} == {
        "host": f"127.0.0.1:{port}",
        "connection": "close",
        "x-api-key": "k",
    }
    around = [get(f"http://127.0.0.1:{port}/admin"), get("http://[/"), get("/ping")]
    assert (await statuses(local, PROXY_PORT, around, service=service))[0] == [403, 400, 403]


async def test_a_listed_host_is_still_under_the_egress_policy_and_its_own_profile(local, server):
    port, seen = await server()
    local.config["network"] = {"read-only": [f"127.0.0.1:{port}", f"localhost:{port}"]}
    requests = [get(f"http://{host}:{port}/") for host in ("127.0.0.1", "localhost")]
    assert (await statuses(local, PROXY_PORT, requests))[0] == [403, 403]
    offline = await statuses(local, PROXY_PORT, requests, profile="read-only", network=False)
    assert offline[0] == [403, 403]
    local.egress = {}
    found, refused = await statuses(local, PROXY_PORT, requests, profile="read-only")
    assert (found, seen) == ([403, 403], [])
    assert ["is at a loopback address" in why for why in refused] == [True, True]


async def test_many_large_requests_pass_at_once(local, server):
    port, seen = await server()
    await local.python(
        f"""
import concurrent.futures, http.client
def echo(number):
    body = bytes([number]) * (900_000 if number < 3 else 10)
    client = http.client.HTTPConnection("127.0.0.1", {SERVICE_PORT})
    client.request("POST", "/echo", iter([body]) if number % 2 else body)
    assert client.getresponse().read() == body
list(concurrent.futures.ThreadPoolExecutor(20).map(echo, range(140)))""",
        service=Service(f"http://127.0.0.1:{port}", ["/echo"]),
    )
    assert len(seen) == 140


async def test_an_answer_streams_and_ends_when_the_client_hangs_up(local):
    hung_up = asyncio.Event()

    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first\n")
        try:
            await asyncio.Future()
        finally:
            hung_up.set()

    source = f"import urllib.request as u; print(u.urlopen('{SERVICE_URL}/a').readline())"
    async with web_server(endless) as port:
        service = Service(f"http://127.0.0.1:{port}", ["/a"])
        script = f'"$SANDBOX_PYTHON" -Sc "{source}"; sleep 600'
        async with local.start(script, service=service) as process:
            assert b"first" in await process.stdout.readline()
            await hung_up.wait()


@pytest.mark.parametrize("entry", ["https://a.com", "a.com:0", "a.com:x", "10.0.0.0/8", "*", ""])
def test_an_allowlist_names_single_hosts(entry):
    with pytest.raises(ValidationError):
        SandboxConfig(network={"read-only": [entry]})


@pytest.mark.parametrize(
    ("origin", "paths"), [("http://a/b", ["/a"]), ("http://a", ["/"]), ("http://a", "/a/")]
)
def test_a_service_is_never_a_whole_server(origin, paths):
    with pytest.raises(ConfigError):
        Service(origin, paths)


frames = st.tuples(st.integers(0, 6), st.integers(0, 5), st.sampled_from([0, 1, link.CHUNK, 2**31]))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(frames, st.integers(1, 6)), max_size=6))
def test_no_frames_make_the_runner_hold_more_than_a_window(script):
    async def play():
        reader = asyncio.StreamReader()
        for (kind, stream, number), times in script:
            body = bytes(min(number, link.CHUNK)) if kind == link.DATA else b""
            reader.feed_data((link.HEADER.pack(kind, stream, number) + body) * times)
        reader.feed_eof()
        ours = link.Link(reader, lambda data: asyncio.sleep(0))
        await ours.serve(lambda stream, port: None)
        for stream in ours.streams.values():
            assert len(await stream.read(2**31)) <= link.WINDOW
            assert stream.closed.is_set()

    asyncio.run(play())
