"""GitHub, Slack and Plane as far as replies reach them, and a receiver of Standard Webhooks.

Each refuses what the real one refuses, in the same way.
"""

import json
import re
import uuid
from contextlib import asynccontextmanager

from aiohttp import web
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

API_TOKEN = "api-token-for-tests-0123456789"
SIGNING_SECRET = "whsec_" + "c2lnbmluZy1zZWNyZXQtZm9yLXRlc3Rz"
_TS = re.compile(r"\d+\.\d+")


class FakeTrackers:
    def __init__(self):
        self.posts = []
        """The path and JSON of each request that took effect."""
        self.attempts = []
        self.troubles = []
        """Responses to give, in turn, in place of the real ones."""
        self.lost_answers = 0
        """How many of the next posts take effect, and then get no answer."""
        self.may_read_slack = True
        self.gates = {}
        """By path: an event that its requests wait for."""
        self.secret = SIGNING_SECRET
        self._external_ids = {}

    @asynccontextmanager
    async def serving(self):
        app = web.Application(middlewares=[self._troubled], client_max_size=16 << 20)
        repository = "/github/repos/{owner}/{repo}"
        item = "/plane/api/v1/workspaces/acme/projects/{project}/work-items/{item}"
        app.router.add_post(repository + r"/issues/{n:\d+}/comments", self._github)
        app.router.add_post(repository + r"/pulls/{n:\d+}/comments/{id:\d+}/replies", self._github)
        app.router.add_get(repository + r"/{kind:issues|pulls}/{n:\d+}/comments", self._comments)
        app.router.add_get("/slack/conversations.{kind:replies|history}", self._conversation)
        app.router.add_post("/slack/{method}", self._slack)
        app.router.add_post(item + "/comments/", self._plane)
        app.router.add_post("/signed/{name}", self._signed)
        app.router.add_post("/open/{name}", self._open)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    @web.middleware
    async def _troubled(self, request, handler):
        await request.read()
        self.attempts.append(request)
        if gate := self.gates.get(request.path):
            await gate.wait()
        answer = self.troubles.pop(0) if self.troubles else await handler(request)
        if self.lost_answers and request.method == "POST":
            self.lost_answers -= 1
            request.transport.abort()
        return answer

    async def _comments(self, request):
        if request.headers.get("Authorization") != f"Bearer {API_TOKEN}":
            return web.json_response({"message": "Bad credentials"}, status=401)
        if not re.fullmatch(r"[\d-]{10}T[\d:]{8}Z", request.query["since"]):
            return web.json_response({"message": "Validation Failed"}, status=422)
        return web.json_response([b for path, b in self.posts if path.startswith(request.path)])

    async def _conversation(self, request):
        query = request.query
        if request.headers.get("Authorization") != f"Bearer {API_TOKEN}":
            return web.json_response({"ok": False, "error": "invalid_auth"})
        if not self.may_read_slack:
            return web.json_response({"ok": False, "error": "missing_scope"})
        if ("ts" in query) != (request.match_info["kind"] == "replies"):
            return web.json_response({"ok": False, "error": "invalid_arguments"})
        messages = [
            body
            for path, body in self.posts
            if path == "/slack/chat.postMessage"
            and (body["channel"], body.get("thread_ts")) == (query["channel"], query.get("ts"))
        ]
        return web.json_response({"ok": True, "messages": messages, "has_more": False})

    async def _open(self, request):
        self.posts.append((request.path, await request.json()))
        return web.Response(status=204)

    async def _signed(self, request):
        try:
            Webhook(self.secret).verify(await request.read(), dict(request.headers))
        except WebhookVerificationError:
            return web.Response(status=401)
        return await self._open(request)

    async def _github(self, request):
        def refusal(status, message):
            return web.json_response({"message": message}, status=status)

        if not request.headers.get("User-Agent"):
            return refusal(403, "Please make sure your request has a User-Agent header")
        if request.headers.get("Authorization") != f"Bearer {API_TOKEN}":
            return refusal(401, "Bad credentials")
        if request.headers.get("X-GitHub-Api-Version", "2022-11-28") != "2022-11-28":
            return refusal(400, "Bad Request")
        body = (await request.json()).get("body")
        if not isinstance(body, str) or not body.strip() or len(body) > 65_536:
            return refusal(422, "Validation Failed")
        await self._open(request)
        return web.json_response({"id": len(self.posts), "body": body}, status=201)

    async def _plane(self, request):
        if request.headers.get("X-API-Key") != API_TOKEN:
            return web.json_response({"detail": "Given API token is not valid"}, status=401)
        if request.content_type != "application/json":
            return web.json_response({"detail": "Unsupported media type"}, status=415)
        comment = await request.json()
        key = request.match_info["project"], *map(comment.get, ("external_source", "external_id"))
        if all(key) and key in self._external_ids:
            error = "Work item comment with the same external id and external source already exists"
            return web.json_response({"error": error, "id": self._external_ids[key]}, status=409)
        if "\0" in comment["comment_html"] or any(len(part or "") > 255 for part in key):
            return web.json_response({"error": "The payload is not valid"}, status=400)
        self._external_ids[key] = str(uuid.uuid4())
        await self._open(request)
        return web.json_response({"id": self._external_ids[key]}, status=201)

    async def _slack(self, request):
        if request.headers.get("Authorization") != f"Bearer {API_TOKEN}":
            error = "invalid_auth"
        elif request.content_type != "application/json":
            error = "invalid_post_type"
        else:
            error = slack_refusal(request.match_info["method"], await request.json())
        if error:
            return web.json_response({"ok": False, "error": error})
        await self._open(request)
        return web.json_response({"ok": True, "ts": f"{len(self.posts)}.000100"})


def slack_refusal(method, message):
    needs = {"chat.postMessage": (), "chat.update": ("ts",), "chat.postEphemeral": ("user",)}
    if method not in needs:
        return "unknown_method"
    if not re.fullmatch(r"[CDG][A-Z0-9]+", message.get("channel", "")):
        return "channel_not_found"
    if not all(map(message.get, needs[method])):
        return "invalid_arguments"
    if not all(_TS.fullmatch(message.get(key, "1.1")) for key in ("ts", "thread_ts")):
        return "invalid_arguments"
    blocks = message.get("blocks", [])
    if not (blocks or message.get("text")):
        return "no_text"
    if len(blocks) > 50 or not all(map(_is_block, blocks)):
        return "invalid_blocks"
    return "msg_blocks_too_long" if len(words_in(blocks)) > 13_000 else None


def words_in(value):
    """All the text of some blocks."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(words_in, value)))
    if not isinstance(value, dict):
        return ""
    text = value.get("text")
    return text if isinstance(text, str) else words_in([*value.values()])


def _is_plain(text, longest):
    return text["type"] == "plain_text" and 0 < len(text["text"]) <= longest


def _is_block(block):
    elements = block.get("elements", [])
    if len(block.get("block_id", "")) > 255:
        return False
    match block["type"]:
        case "context":
            return 0 < len(elements) <= 10 and all(_is_plain(each, 3000) for each in elements)
        case "rich_text":
            return all(
                part["type"] in ("rich_text_section", "rich_text_preformatted")
                and all(each["type"] == "text" and each["text"] for each in part["elements"])
                for part in elements
            )
        case "actions":
            return 0 < len({each["action_id"] for each in elements}) == len(elements) <= 25 and all(
                _is_plain(each["text"], 75) and len(json.dumps(each.get("value"))) <= 2000
                for each in elements
            )
        case "input":
            return (
                _is_plain(block["label"], 2000) and block["element"]["type"] == "plain_text_input"
            )
    return False
