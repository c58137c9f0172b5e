import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tailrace.mcp import McpServer, pinning
from tailrace_cli.dev.ports import free_port
from tests.support.waiting import eventually

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501
UNRULY = [sys.executable, str(Path(__file__).with_name("unruly.py"))]


def pinned(*arguments, **options):
    with pinning():
        return McpServer(*arguments, **options)


@contextmanager
def listening(command):
    """Gives the port, which is the command's last argument."""
    port = free_port()
    with subprocess.Popen([*command, str(port)]) as process:
        try:
            yield port
        finally:
            process.kill()


async def url_at(port):
    def is_open():
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", port)) == 0
        return True

    await eventually(is_open)
    return f"http://127.0.0.1:{port}/mcp"
