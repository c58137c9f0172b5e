"""Listing and deciding approvals."""

from typing import Any

from tailrace.client.base import BaseClient
from tailrace.errors import NotFound
from tailrace_schemas.approvals import Approval, ApprovalList, Decision, run_of


class Approvals:
    """`user`, in a decision, names the person for whom a product's credential decides."""

    def __init__(self, client: BaseClient) -> None:
        self._client = client

    async def pending(
        self,
        *,
        run: str | None = None,
        agent: str | None = None,
        user: str | None = None,
        room: str | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> ApprovalList:
        """One page, those of the oldest runs first. `run` takes in the runs below it."""
        query = {"run": run, "agent": agent, "user": user, "limit": limit, "after": after}
        query["room"] = room
        return await self._client.request("GET", "/v1/approvals", ApprovalList, query=query)

    async def get(self, id: str) -> Approval:
        return await self._client.request("GET", _path(id), Approval)

    async def approve(
        self, id: str, *, arguments: dict[str, Any] | None = None, user: str | None = None
    ) -> Approval:
        """With `arguments`, the call runs with those instead."""
        return await self.decide(id, Decision("approve", arguments, user=user))

    async def deny(self, id: str, reason: str = "", *, user: str | None = None) -> Approval:
        return await self.decide(id, Decision("deny", reason=reason, user=user))

    async def answer(self, id: str, answer: str, *, user: str | None = None) -> Approval:
        return await self.decide(id, Decision("answer", answer=answer, user=user))

    async def decide(self, id: str, decision: Decision) -> Approval:
        request = self._client.request
        return await request("POST", _path(id), Approval, body=decision, repeatable=True)


def _path(id: str) -> str:
    if run_of(id) is None:
        raise NotFound(f"{id!r} is not an approval's id, which begins with apr_.")
    return f"/v1/approvals/{id}"
