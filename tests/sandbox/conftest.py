import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from tailrace.config import Settings
from tailrace.sandbox import Command, empty_folders, run, sandbox_for
from tests.sandbox.kubernetes_fake import CLAIM, NAMESPACE, TOKEN, FakeCluster
from tests.sandbox.places import web_server

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


class Box:
    """One workspace's folders, and the settings under which to run commands in them."""

    def __init__(self, root, kubernetes=None):
        self.config = {"folder": str(root / "workspaces"), "kubernetes": kubernetes}
        self.egress = {"allow": ["127.0.0.1"]}

    @property
    def settings(self):
        return Settings.model_validate({"sandbox": self.config, "egress": self.egress})

    def command(self, script, profile="workspace-write", **options):
        argv = ["bash", "-c", script] if isinstance(script, str) else script
        return Command(argv, tenant="acme", folders=self.folders, profile=profile, **options)

    def start(self, script, **options):
        return sandbox_for(self.settings).start(self.command(script, **options))

    async def run(self, script, stdin=b"", **options):
        return await run(sandbox_for(self.settings), self.command(script, **options), stdin)

    async def python(self, source, **options):
        finished = await self.run('"$SANDBOX_PYTHON" -S -', source.encode(), **options)
        assert finished.exit.ok, finished
        return finished


@pytest.fixture(scope="session")
def account(tmp_path_factory):
    folder = tmp_path_factory.mktemp("account")
    words = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=fake "
        "-addext subjectAltName=IP:127.0.0.1 -keyout server.key -out ca.crt"
    )
    subprocess.run(words.split(), cwd=folder, check=True, capture_output=True)
    (folder / "token").write_text(TOKEN)
    return folder


@pytest.fixture
async def local(tmp_path):
    box = Box(tmp_path)
    async with empty_folders(box.settings) as box.folders:
        yield box


@pytest.fixture
async def clustered(tmp_path, account):
    cluster = FakeCluster(tmp_path / "node", tmp_path / "workspaces")
    async with cluster.serving(account) as url:
        names = {"image": "example.com/sandbox:1", "namespace": NAMESPACE, "volume_claim": CLAIM}
        box = Box(tmp_path, {**names, "api_url": url, "account_folder": str(account)})
        box.cluster = cluster
        async with empty_folders(box.settings) as box.folders:
            yield box


@pytest.fixture(params=["local", "clustered"])
def box(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def server():
    """Starts a server that echoes bodies, and gives its port and the requests that it has had."""
    async with AsyncExitStack() as stack:

        async def start():
            seen = []

            async def echo(request):
                seen.append(request)
                return web.Response(body=await request.content.read() or b"hello")

            return await stack.enter_async_context(web_server(echo)), seen

        yield start
