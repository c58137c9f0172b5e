"""Credentials, and requests made with them."""

from tests.support.stack import STRUCTURED, task_event


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Holder:
    """Makes a stack's requests with one token."""

    def __init__(self, stack, token, made=None):
        self.stack, self.token, self.made = stack, token, made

    async def http(self, method, path, body=None, headers=None, **query):
        headers = bearer(self.token) | (headers or {})
        return await self.stack.http(method, path, body, who=None, headers=headers, **query)

    async def ok(self, method, path, body=None, **query):
        answer = await self.http(method, path, body, **query)
        assert answer.status < 300, answer
        return answer.json if answer.body else None

    async def status(self):
        return (await self.http("GET", "/v1/whoami")).status

    async def gets(self, status):
        return await self.status() == status

    async def offer(self, agent, input="Hi.", **task):
        return await self.http("POST", "/v1/tasks", task_event(agent, input, **task), STRUCTURED)

    async def submit(self, agent, input="Hi.", **task):
        answer = await self.offer(agent, input, **task)
        assert answer.status == 202, answer
        return answer.json["run_id"]

    async def key(self, **wanted):
        made = await self.ok("POST", "/v1/keys", {"name": "test", **wanted})
        return Holder(self.stack, made["token"], made)

    async def mint(self, user, **wanted):
        made = await self.ok("POST", "/v1/tokens", {"user": user, **wanted})
        return Holder(self.stack, made["token"], made)

    async def revoke(self, key):
        return await self.ok("DELETE", f"/v1/keys/{key.made['id']}")

    async def audit(self, **query):
        return (await self.ok("GET", "/v1/audit", **query))["entries"]
