"""Process 1 of every sandbox: it runs the command, watches its limits and carries its connections.

As process 1 it takes no signal from the command, and the kernel kills all else when it ends, which
it does as soon as the runner is gone. Like link.py, it needs only the standard library of 3.11.
"""

import asyncio
import ctypes
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from tailrace.sandbox.link import MAX_CONNECTIONS, Link, copy_in, copy_out, read_line, writing_to

_PR_SET_DUMPABLE = 4
_SAMPLE_SECONDS = 0.1


def main() -> None:
    if os.getpid() != 1:  # It signals every process that it can see.
        sys.exit("The supervisor must be process 1 of a namespace of its own.")
    # So that the command, which has the same user, cannot trace it or open its descriptors.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("The supervisor cannot shield itself from the command.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    channel = _await_runner(sys.argv[1], float(sys.argv[2])) if sys.argv[1:] else None
    asyncio.run(_serve(channel or socket.socket(fileno=0)))


def _await_runner(path: str, seconds: float) -> socket.socket:
    """A container's own output goes to the node's logs, so there the runner comes by a socket."""
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(path)
        door.listen()
        door.settimeout(seconds)
        channel, _ = door.accept()
    Path(path).unlink()
    return channel


async def _serve(channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    link = Link(reader, writing_to(writer))
    async with asyncio.TaskGroup() as group:  # Any fault here ends the sandbox.
        group.create_task(_supervise(link))
        await link.serve(lambda stream, port: None)
        os._exit(0)


async def _supervise(link: Link) -> None:
    order = json.loads(await read_line(link.control, sys.maxsize))
    room = asyncio.Semaphore(MAX_CONNECTIONS)
    for port in order["ports"]:
        await asyncio.start_server(partial(_carry, link, room, port), "127.0.0.1", port)
    await link.control.write(b"+")
    result = await _run(link, order)
    await link.stdin.close()
    await link.control.write(json.dumps(result).encode() + b"\n")


async def _run(link: Link, order: dict[str, Any]) -> str | int:
    """The command's status, or the name of the limit that stopped it."""
    a_child_ended = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, a_child_ended.set)
    try:
        child = _spawn(order)
    except OSError as error:
        await link.stderr.write(f"{order['argv'][0]!r}: {error.strerror}\n".encode())
        return 127 if isinstance(error, FileNotFoundError) else 126
    assert child.stdin and child.stdout and child.stderr
    async with asyncio.TaskGroup() as group:
        feeding = group.create_task(_feed(link, child.stdin))
        group.create_task(copy_in(await _reader_of(child.stdout), link.stdout))
        group.create_task(copy_in(await _reader_of(child.stderr), link.stderr))
        result: str | int | None
        while (result := _reap(child.pid)) is None and (result := _excess(order)) is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(a_child_ended.wait(), _SAMPLE_SECONDS)
            a_child_ended.clear()
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # What it left behind would hold the pipes open.
        feeding.cancel()
    return result


def _spawn(order: dict[str, Any]) -> "subprocess.Popen[bytes]":
    def confine() -> None:
        for name, wanted in order["rlimits"].items():
            kind = getattr(resource, name)
            hard = resource.getrlimit(kind)[1]
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(kind, (limit, limit))

    return subprocess.Popen(
        order["argv"],
        env={**order["env"], "SANDBOX_PYTHON": sys.executable},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=confine,
        start_new_session=True,
    )


def _reap(command: int) -> int | None:
    """Collect the dead, orphans too, and give the command's status if it is among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == command:
            code = os.waitstatus_to_exitcode(ended[1])
            return code if code >= 0 else 128 - code
    return None


def _excess(order: dict[str, Any]) -> str | None:
    # RLIMIT_AS would count the address space that JavaScript engines reserve and never use.
    # Memory that no process maps is not counted.
    threads = kilobytes = 0
    for process in Path("/proc").iterdir():
        if process.name.isdigit() and process.name != "1":
            with suppress(FileNotFoundError, ProcessLookupError):
                for line in (process / "status").read_bytes().split(b"\n"):
                    if line.startswith((b"RssAnon:", b"RssShmem:", b"VmSwap:")):
                        kilobytes += int(line.split()[1])
                    elif line.startswith(b"Threads:"):
                        threads += int(line.split()[1])
    if threads > order["processes"]:
        return "processes"
    return "memory" if kilobytes * 1024 > order["memory"] else None


async def _reader_of(pipe: IO[bytes]) -> asyncio.StreamReader:
    reader = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    return reader


async def _feed(link: Link, pipe: IO[bytes]) -> None:
    loop = asyncio.get_running_loop()
    transport, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), pipe
    )
    writer = asyncio.StreamWriter(transport, protocol, None, loop)
    await copy_out(link.stdin, writer)
    writer.close()
    await link.stdin.close()


async def _carry(
    link: Link,
    room: asyncio.Semaphore,
    port: int,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    async with room:
        stream = await link.open(port)
        sending = asyncio.create_task(copy_in(reader, stream))
        await copy_out(stream, writer)
        sending.cancel()
        writer.close()
        await stream.close()
