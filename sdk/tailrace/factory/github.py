"""GitHub as a tracker."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Literal, get_args
from urllib.parse import quote

from tailrace import ConfigError, Conflict, NotFound
from tailrace.factory.github_api import RAW, Api, Json, Secret
from tailrace.factory.tracker import Check, Context, Issue, Pull, Review

type MergeMethod = Literal["squash", "merge", "rebase"]

_NAME = re.compile(r"[A-Za-z0-9_-]+/(?!\.\.?$)[A-Za-z0-9_.-]+")
_MARK = "<!-- tailrace -->"
"""The gateway starts no run for a comment that begins with it."""
_BOARDS = "tailrace/board/"
_BOARD_FILE = "board.json"
_BOARDS_KEPT = 20
_PASSING = "success", "neutral", "skipped"
_LAST_EDIT = """query($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) {
    issue(number: $number) { lastEditedAt editor { login type: __typename } }
  }
}"""


class GitHub:
    def __init__(
        self,
        name: str,
        *,
        secret: Secret = "github",
        base: str = "main",
        merge_method: MergeMethod = "squash",
        api_url: str = "https://api.github.com",
        web_url: str = "https://github.com",
        clone_url: str | None = None,
    ) -> None:
        if not _NAME.fullmatch(name):
            raise ConfigError('GitHub: a repository is named like "acme/shop".')
        if merge_method not in get_args(MergeMethod.__value__):
            raise ConfigError("GitHub: merge_method is one of squash, merge, rebase.")
        self._page = f"{web_url.rstrip('/')}/{name}"
        self.repository = clone_url or f"{self._page}.git"
        self.base = base
        self._owner, self._name = name.split("/")
        self._merge_method = merge_method
        self._api = Api(api_url.rstrip("/"), name, secret)

    async def token(self, ctx: Context) -> str:
        return await self._api.token(ctx)

    async def labelled(self, ctx: Context, label: str) -> AsyncIterator[int]:
        async for issue in self._api.each(ctx, "issues", labels=label, direction="asc"):
            if "pull_request" not in issue:
                yield issue["number"]

    async def issue(self, ctx: Context, number: int, label: str) -> Issue | None:
        try:
            found = await self._api.get(ctx, f"issues/{number}")
        except NotFound:
            return None
        if "pull_request" in found:
            return None
        labelling, people = None, list[str | None]()
        is_open = found["state"] == "open"
        # The text is read first, so whoever changed it before that is among the people.
        if is_open and any(_same(each["name"], label) for each in found["labels"]):
            labelling, people = await self._history(ctx, number, label)
        return Issue(number, found["title"], found["body"] or "", is_open, labelling, people)

    async def _history(self, ctx: Context, number: int, label: str) -> tuple[str, list[str | None]]:
        labelling, at, people = "", "", list[str | None]([None])
        async for event in self._api.each(ctx, f"issues/{number}/events"):
            if event["event"] == "labeled" and _same(event["label"]["name"], label):
                labelling, at = str(event["id"]), event["created_at"]
                people = [_person(event["actor"])]
            elif event["event"] == "renamed":
                people.append(_person(event["actor"]))
        # The REST API does not say who has edited a body.
        found = await self._api.graphql(
            ctx, _LAST_EDIT, owner=self._owner, name=self._name, number=number
        )
        edit = found["repository"]["issue"]
        if edit["lastEditedAt"] and edit["lastEditedAt"] >= at:  # Both are UTC, to the second.
            people.append(_person(edit["editor"]))
        return labelling, people

    async def may_write(self, ctx: Context, person: str) -> bool:
        try:
            found = await self._api.get(ctx, f"collaborators/{quote(person, safe='')}/permission")
        except NotFound:
            return False
        return found["permission"] in ("admin", "write")

    async def comment(self, ctx: Context, issue: int, markdown: str) -> None:
        path, opening = f"issues/{issue}/comments", f"{_MARK}\n<!-- {ctx.idempotency_key} -->\n\n"
        async for comment in self._api.each(ctx, path):
            if (comment.get("body") or "").startswith(opening):
                return
        await self._api.send(ctx, "POST", path, body=opening + markdown)

    async def unlabel(self, ctx: Context, issue: int, label: str) -> None:
        with suppress(NotFound):
            await self._api.send(ctx, "DELETE", f"issues/{issue}/labels/{quote(label, safe='')}")

    async def close(self, ctx: Context, issue: int) -> None:
        path = f"issues/{issue}"
        await self._api.send(ctx, "PATCH", path, state="closed", state_reason="completed")

    async def propose(self, ctx: Context, branch: str, title: str, markdown: str) -> int:
        api, body = self._api, f"{_MARK}\n\n{markdown}"
        where = {"head": f"{self._owner}:{branch}", "base": self.base}
        # GitHub itself refuses a second open one for the same head and base.
        if not (found := await api.get(ctx, "pulls", **where)):
            try:
                made = await api.send(ctx, "POST", "pulls", title=title, body=body, **where)
                return int(made["number"])
            except Conflict:
                if not (found := await api.get(ctx, "pulls", **where)):
                    raise
        await api.send(ctx, "PATCH", f"pulls/{found[0]['number']}", body=body)
        return int(found[0]["number"])

    async def pull(self, ctx: Context, number: int) -> Pull:
        found = await self._api.get(ctx, f"pulls/{number}")
        head, base = found["head"]["sha"], found["base"]["ref"]
        if found["state"] != "open":
            return Pull("merged" if found["merged"] else "closed", head, base)
        checks, reviews = await self._checks(ctx, head), await self._reviews(ctx, number)
        # `mergeable` is null until GitHub has worked it out.
        can = bool(found["mergeable"]) and found["mergeable_state"] not in ("blocked", "behind")
        return Pull("open", head, base, found.get("draft", False), checks, reviews, can)

    async def _checks(self, ctx: Context, commit: str) -> list[Check]:
        """CI reports in either of two ways."""
        runs = self._api.each(ctx, f"commits/{commit}/check-runs", "check_runs")
        statuses = self._api.each(ctx, f"commits/{commit}/status", "statuses")
        checks = [
            _check(each["name"], each["conclusion"], *map(each["output"].get, ("title", "summary")))
            async for each in runs
        ]
        return checks + [
            _check(each["context"], each["state"], each["description"]) async for each in statuses
        ]

    async def _reviews(self, ctx: Context, number: int) -> list[Review]:
        path, latest = f"pulls/{number}/reviews", dict[str, Json]()
        async for review in self._api.each(ctx, path):  # The oldest first.
            person = _person(review["user"])
            if person and review["state"] in ("APPROVED", "CHANGES_REQUESTED", "DISMISSED"):
                latest[person] = review
        reviews = []
        for person, review in latest.items():
            if review["state"] == "DISMISSED" or not await self.may_write(ctx, person):
                continue
            approves, said = review["state"] == "APPROVED", [review["body"]]
            if not approves:
                remarks = self._api.each(ctx, f"{path}/{review['id']}/comments")
                said += [f"{each['path']}: {each['body']}" async for each in remarks]
            text = "\n\n".join(filter(None, said))
            reviews.append(Review(str(review["id"]), person, review["commit_id"], approves, text))
        return reviews

    def link(self, pull: int) -> str:
        return f"{self._page}/pull/{pull}"

    async def merge(self, ctx: Context, pull: int, commit: str, subject: str) -> None:
        await self._api.send(
            ctx,
            "PUT",
            f"pulls/{pull}/merge",
            sha=commit,
            merge_method=self._merge_method,
            commit_title=subject,
            # Or a repository's settings could put the models' text there, with no fence round it.
            commit_message=f"Checked, reviewed and approved at {commit}.",
        )

    async def board(self, ctx: Context) -> tuple[int, str]:
        if not (versions := await self._boards(ctx)):
            return 0, ""
        latest, path = max(versions), f"contents/{_BOARD_FILE}"
        file = await self._api.request(
            ctx, "GET", path, query={"ref": versions[latest]}, accept=RAW
        )
        return latest, file.text

    async def offer_board(self, ctx: Context, version: int, text: str) -> None:
        """Each version is a ref of its own, since to create a ref is GitHub's one sure atom.

        A writer so late that its version has been deleted creates one that is not the latest.
        """
        api = self._api
        file = {"path": _BOARD_FILE, "mode": "100644", "type": "blob", "content": text}
        tree = await api.send(ctx, "POST", "git/trees", tree=[file])
        message = f"The factories' board, version {version}"
        commit = await api.send(ctx, "POST", "git/commits", message=message, tree=tree["sha"])
        try:
            ref = f"refs/{_BOARDS}{version}"
            await api.send(ctx, "POST", "git/refs", ref=ref, sha=commit["sha"])
        except Conflict:
            if max(await self._boards(ctx), default=0) < version:
                raise
        for old in await self._boards(ctx):
            if old <= version - _BOARDS_KEPT:
                with suppress(Conflict, NotFound):  # Another factory has deleted it.
                    await api.send(ctx, "DELETE", f"git/refs/{_BOARDS}{old}")

    async def _boards(self, ctx: Context) -> dict[int, str]:
        refs = await self._api.get(ctx, f"git/matching-refs/{_BOARDS.rstrip('/')}")
        names = {
            each["ref"].removeprefix(f"refs/{_BOARDS}"): each["object"]["sha"] for each in refs
        }
        return {int(name): commit for name, commit in names.items() if name.isdecimal()}


def _same(label: str, other: str) -> bool:
    return label.lower() == other.lower()


def _person(account: Json | None) -> str | None:
    return account["login"] if account and account["type"] == "User" else None


def _check(name: str, result: str | None, *said: str | None) -> Check:
    if result in (None, "pending"):
        return Check(name, "pending")
    text = "\n".join(filter(None, said))
    return Check(name, "passed" if result in _PASSING else "failed", text)
