"""A repository and web servers on loopback, for sandboxes to reach or fail to reach."""

import base64
import os
import subprocess
from asyncio import to_thread
from contextlib import asynccontextmanager

import psutil
from aiohttp import web

_GIT_ENV = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}


def git(folder, *words):
    argv = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *map(str, words)]
    done = subprocess.run(argv, cwd=folder, env=_GIT_ENV, check=True, capture_output=True)
    return os.fsdecode(done.stdout).strip()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def bare_repository(folder, files):
    write(source := folder / "source", files)
    git(source, "init", "-b", "main")
    git(source, "add", "--force", ".")
    git(source, "commit", "-m", "Begin")
    git(folder, "clone", "--bare", source, "origin.git")
    return folder / "origin.git"


def running(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or ())]


@asynccontextmanager
async def web_server(handler):
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def git_over_http(root, token):
    """Git's own server, for those who have the token."""
    wanted = "Basic " + base64.b64encode(f"x-access-token:{token}".encode()).decode()

    async def handle(request):
        if request.headers.get("authorization") != wanted:
            return web.Response(status=403)
        env = _GIT_ENV | {
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "run",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
        }
        argv, body = ["git", "http-backend"], await request.read()
        done = await to_thread(subprocess.run, argv, env=env, input=body, capture_output=True)
        head, _, answer = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return web.Response(body=answer, headers=headers)

    return handle
