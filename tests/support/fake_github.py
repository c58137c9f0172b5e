"""GitHub's API for one repository, over a real bare repository.

It follows the published description of version 2022-11-28, and refuses any route, parameter or
field that is not here. Nothing here imports Tailrace.
"""

import itertools
import json
import os
import re
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

from aiohttp import web

TOKEN = "token-of-the-fake-github-0123456789"
OWNER, NAME = "acme", "shop"
ROLES = {"maintainer": "admin", "colleague": "write", "ci[bot]": "write", "triager": "read"}
PAGES = "per_page", "page"
_SELF = "factory[bot]"
_RAW = "application/vnd.github.raw+json"
_CLOSES = re.compile(r"(?i)\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?):? +#(\d+)")
_EDIT_QUERY = re.compile(
    r"query\(\$owner: String!, \$name: String!, \$number: Int!\) \{ repository\(owner: \$owner, "
    r"name: \$name\) \{ issue\(number: \$number\) \{ lastEditedAt editor \{ login type: __typename "
    r"\} \} \} \}"
)


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


def require(condition, status=422, message="Validation Failed"):
    if not condition:
        raise Refusal(status, message)


def account(login):
    return login and {"login": login, "type": "Bot" if login.endswith("[bot]") else "User"}


class FakeGitHub:
    def __init__(self, bare, *, page_size=100):
        self.bare, self.page_size = bare, page_size
        self._read = {}
        self.roles = dict(ROLES)
        self.issues, self.pulls = {}, {}
        self.check_runs, self.statuses = {}, {}
        self.requests = []
        """The name of each request's handler."""
        self.mistakes = []
        """Requests that the API's description does not allow. A correct client leaves it empty."""
        self.before, self.after = {}, {}
        """By handler: async functions, one for each request. A response replaces the real one."""
        self._ids = itertools.count(1000)

    async def __aenter__(self):
        app = web.Application()
        issue, pull = r"issues/{n:\d+}", r"pulls/{n:\d+}"
        for method, path, handler, required, optional in [
            ("GET", "issues", self._list_issues, (), ("labels", "direction", *PAGES)),
            ("GET", issue, self._get_issue, (), ()),
            ("PATCH", issue, self._update_issue, (), ("state", "state_reason")),
            ("GET", f"{issue}/events", self._list_events, (), PAGES),
            ("GET", f"{issue}/comments", self._list_comments, (), PAGES),
            ("POST", f"{issue}/comments", self._create_comment, ("body",), ()),
            ("DELETE", issue + "/labels/{label}", self._remove_label, (), ()),
            ("GET", "collaborators/{login}/permission", self._get_permission, (), ()),
            ("GET", "pulls", self._list_pulls, (), ("head", "base", *PAGES)),
            ("POST", "pulls", self._create_pull, ("head", "base", "title"), ("body",)),
            ("GET", pull, self._get_pull, (), ()),
            ("PATCH", pull, self._update_pull, (), ("body",)),
            ("GET", f"{pull}/reviews", self._list_reviews, (), PAGES),
            ("GET", pull + r"/reviews/{id:\d+}/comments", self._list_remarks, (), PAGES),
            (
                "PUT",
                f"{pull}/merge",
                self._merge,
                (),
                ("sha", "merge_method", "commit_title", "commit_message"),
            ),
            ("GET", "commits/{ref}/check-runs", self._list_check_runs, (), PAGES),
            ("GET", "commits/{ref}/status", self._get_status, (), PAGES),
            ("GET", "contents/{path}", self._get_content, (), ("ref",)),
            ("GET", "git/matching-refs/{ref:.*}", self._list_refs, (), ()),
            ("POST", "git/trees", self._create_tree, ("tree",), ()),
            ("POST", "git/commits", self._create_commit, ("message", "tree"), ()),
            ("POST", "git/refs", self._create_ref, ("ref", "sha"), ()),
            ("DELETE", "git/refs/{ref:.+}", self._delete_ref, (), ()),
        ]:
            served = self._strictly(handler, required, optional)
            app.router.add_route(method, f"/repos/{OWNER}/{NAME}/{path}", served)
        app.router.add_post("/graphql", self._strictly(self._graphql, ("query",), ("variables",)))
        app.router.add_route("*", "/{rest:.*}", self._unknown)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()

    # What people and CI do.

    def open_issue(self, title, body=None, *, label="factory", by="maintainer"):
        number = len(self.issues) + 1
        self.issues[number] = {"number": number, "title": title, "body": body, "state": "open"}
        self.issues[number] |= {"labels": [], "events": [], "log": [], "edit": (None, None)}
        if label:
            self.label(number, label, by)
        return number

    def label(self, number, name="factory", by="maintainer"):
        self.unlabel(number, name, by)
        self.issues[number]["labels"].append({"name": name})
        self._happened(number, "labeled", by, label={"name": name})

    def unlabel(self, number, name="factory", by="maintainer"):
        if {"name": name} in (labels := self.issues[number]["labels"]):
            labels.remove({"name": name})
            self._happened(number, "unlabeled", by, label={"name": name})

    def edit(self, number, by, *, title=None, body=None):
        issue = self.issues[number]
        if title:
            self._happened(number, "renamed", by, rename={"from": issue["title"], "to": title})
            issue["title"] = title
        if body:
            issue["body"], issue["edit"] = body, (self._now(), by)

    def review(self, number, by="colleague", state="APPROVED", body="", *, commit=None, remarks=()):
        review = {"id": next(self._ids), "user": account(by), "state": state, "body": body}
        review |= {"commit_id": commit or self.head(number), "remarks": list(remarks)}
        self.pulls[number]["reviews"].append(review)
        return review

    def report(self, number, name, conclusion, summary=None):
        """A check run on the pull request's head; under way if it has no conclusion."""
        self.check_runs.setdefault(self.head(number), {})[name] = {
            "name": name,
            "status": "completed" if conclusion else "in_progress",
            "conclusion": conclusion,
            "output": {"title": None, "summary": summary},
        }

    def push(self, branch, path, text):
        """Commit one file at the top of the branch."""
        kept = [e for e in self.git("ls-tree", branch).splitlines() if e.split("\t")[1] != path]
        blob = self.git("hash-object", "-w", "--stdin", stdin=text)
        tree = self.git("mktree", stdin="\n".join([*kept, f"100644 blob {blob}\t{path}"]))
        commit = self.git("commit-tree", tree, "-p", branch, "-m", f"Change {path}")
        self.git("update-ref", f"refs/heads/{branch}", commit)
        return commit

    def _read_git(self, *arguments, refusal=None):
        """Polling asks the same again and again, and no answer changes until a ref does."""
        files = [*Path(self.bare).glob("refs/**/*"), Path(self.bare, "packed-refs")]
        try:
            key = arguments, *((each, each.read_bytes()) for each in files if each.is_file())
        except FileNotFoundError:  # A push has just renamed its lock.
            return self.git(*arguments, refusal=refusal)
        if key not in self._read:
            self._read[key] = self.git(*arguments, refusal=refusal)
        return self._read[key]

    def head(self, number):
        pull = self.pulls[number]
        return pull["merged_head"] or self._read_git("rev-parse", f"refs/heads/{pull['branch']}")

    def comments(self, number):
        return [each["body"] for each in self.issues[number]["log"]]

    def git(self, *arguments, stdin="", refusal=None):
        identity = "-c", "user.name=GitHub", "-c", "user.email=noreply@example.com"
        done = subprocess.run(
            ["git", *identity, *arguments],
            env={"PATH": os.environ["PATH"], "GIT_DIR": str(self.bare)},
            input=stdin.encode(),
            capture_output=True,
        )
        if done.returncode and refusal:
            raise Refusal(*refusal)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode().strip()

    def _now(self):
        time = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=next(self._ids))
        return time.strftime("%Y-%m-%dT%H:%M:%SZ")

    def _happened(self, number, event, by, **details):
        happening = {"id": next(self._ids), "event": event, "actor": account(by), **details}
        self.issues[number]["events"].append(happening | {"created_at": self._now()})

    # The API.

    async def _unknown(self, request):
        self.mistakes.append(f"{request.method} {request.path}")
        return web.json_response({"message": "Not Found"}, status=404)

    def _strictly(self, handler, required, optional):
        name = handler.__name__.lstrip("_")

        async def serve(request):
            self.requests.append(name)
            given = await request.json() if request.can_read_body else dict(request.query)
            if self.before.get(name) and (instead := await self.before[name].pop(0)()) is not None:
                return instead
            try:
                headers = request.headers
                require(headers.get("User-Agent"), 403, "Your request needs a User-Agent header")
                require(headers.get("Authorization") == f"Bearer {TOKEN}", 401, "Bad credentials")
                require(headers.get("X-GitHub-Api-Version") == "2022-11-28", 400, "Bad Request")
                if not {*required} <= given.keys() <= {*required, *optional}:
                    self.mistakes.append(f"{name} with {sorted(given)}")
                    raise Refusal(422, "Invalid request.")
                response = handler(request, given)
            except Refusal as refusal:
                response = web.json_response({"message": refusal.message}, status=refusal.status)
            if self.after.get(name) and (instead := await self.after[name].pop(0)()) is not None:
                return instead
            return response

        return serve

    def _page(self, request, items, under=None, **rest):
        size = min(int(request.query.get("per_page", 30)), self.page_size)
        page = int(request.query.get("page", 1))
        link = f'<{request.url.update_query(page=page + 1)}>; rel="next"'
        shown = items[(page - 1) * size : page * size]
        return web.json_response(
            {"total_count": len(items), under: shown, **rest} if under else shown,
            headers={"Link": link} if page * size < len(items) else {},
        )

    def _found(self, request, among):
        require((number := int(request.match_info["n"])) in among, 404, "Not Found")
        return among[number]

    def _issue_view(self, issue):
        view = {key: issue[key] for key in ("number", "title", "body", "state", "labels")}
        return view | ({"pull_request": {}} if issue["number"] in self.pulls else {})

    def _list_issues(self, request, given):
        wanted = set(filter(None, given.get("labels", "").lower().split(",")))
        found = [
            self._issue_view(each)
            for each in self.issues.values()
            if each["state"] == "open" and wanted <= {x["name"].lower() for x in each["labels"]}
        ]
        return self._page(request, found if given.get("direction") == "asc" else found[::-1])

    def _get_issue(self, request, given):
        return web.json_response(self._issue_view(self._found(request, self.issues)))

    def _update_issue(self, request, given):
        require(given["state"] in ("open", "closed"))
        require(given.get("state_reason") in ("completed", "not_planned", "reopened", None))
        self._found(request, self.issues)["state"] = given["state"]
        return self._get_issue(request, given)

    def _list_events(self, request, given):
        return self._page(request, self._found(request, self.issues)["events"])

    def _list_comments(self, request, given):
        return self._page(request, self._found(request, self.issues)["log"])

    def _create_comment(self, request, given):
        require(0 < len(given["body"].strip()) <= 65_536)
        comment = {"id": next(self._ids), "body": given["body"], "user": account(_SELF)}
        self._found(request, self.issues)["log"].append(comment)
        return web.json_response(comment, status=201)

    def _remove_label(self, request, given):
        issue, name = self._found(request, self.issues), request.match_info["label"]
        require({"name": name} in issue["labels"], 404, "Label does not exist")
        self.unlabel(issue["number"], name, _SELF)
        return web.json_response(issue["labels"])

    def _get_permission(self, request, given):
        return web.json_response(
            {"permission": self.roles.get(request.match_info["login"], "read")}
        )

    def _graphql(self, request, given):
        if not _EDIT_QUERY.fullmatch(" ".join(given["query"].split())):
            self.mistakes.append(given["query"])
            return web.json_response({"errors": [{"message": "Parse error"}]})
        asked = given["variables"]
        assert (asked["owner"], asked["name"]) == (OWNER, NAME)
        at, by = self.issues[asked["number"]]["edit"]
        issue = {"lastEditedAt": at, "editor": account(by)}
        return web.json_response({"data": {"repository": {"issue": issue}}})

    def _pull_view(self, pull):
        number = pull["number"]
        return {
            **{key: self.issues[number][key] for key in ("number", "title", "body", "state")},
            "head": {"ref": pull["branch"], "sha": self.head(number)},
            "base": {"ref": pull["base"]},
            "draft": pull["draft"],
        }

    def _open_pulls(self, head, base):
        """A head with no owner filters nothing."""
        return [
            each
            for number, each in self.pulls.items()
            if self.issues[number]["state"] == "open"
            and (":" not in head or head == f"{OWNER}:{each['branch']}")
            and base in (None, each["base"])
        ]

    def _list_pulls(self, request, given):
        found = self._open_pulls(given.get("head", ""), given.get("base"))
        return self._page(request, [self._pull_view(each) for each in found])

    def _create_pull(self, request, given):
        branch, base = given["head"].removeprefix(f"{OWNER}:"), given["base"]
        require(0 < len(given["title"]) <= 256 and len(given.get("body", "")) <= 65_536)
        span = f"refs/heads/{base}..refs/heads/{branch}"
        ahead = self.git("rev-list", span, "--", refusal=(422, "Validation Failed"))
        require(ahead, message=f"No commits between {base} and {branch}")
        is_first = not self._open_pulls(f"{OWNER}:{branch}", base)
        require(is_first, message=f"A pull request already exists for {OWNER}:{branch}.")
        number = self.open_issue(given["title"], given.get("body"), label=None)
        self.pulls[number] = {"number": number, "branch": branch, "base": base, "reviews": []}
        self.pulls[number] |= {"draft": False, "blocked": False, "merged_head": None}
        return web.json_response(self._pull_view(self.pulls[number]), status=201)

    def _merged_tree(self, pull):
        head = self.head(pull["number"])
        refusal = 405, "Pull Request is not mergeable"
        return self._read_git("merge-tree", "--write-tree", pull["base"], head, refusal=refusal)

    def _get_pull(self, request, given):
        pull = self._found(request, self.pulls)
        try:
            self._merged_tree(pull)
            state = "blocked" if pull["blocked"] else "clean"
        except Refusal:
            state = "dirty"
        merging = {"mergeable": state != "dirty", "mergeable_state": state}
        return web.json_response(
            self._pull_view(pull) | merging | {"merged": pull["merged_head"] is not None}
        )

    def _update_pull(self, request, given):
        require(len(given["body"]) <= 65_536)
        self.issues[self._found(request, self.pulls)["number"]]["body"] = given["body"]
        return self._get_pull(request, given)

    def _list_reviews(self, request, given):
        reviews = self._found(request, self.pulls)["reviews"]
        return self._page(request, [{k: r[k] for k in r if k != "remarks"} for r in reviews])

    def _list_remarks(self, request, given):
        reviews = {str(each["id"]): each for each in self._found(request, self.pulls)["reviews"]}
        return self._page(request, reviews[request.match_info["id"]]["remarks"])

    def _merge(self, request, given):
        pull = self._found(request, self.pulls)
        issue, head = self.issues[pull["number"]], self.head(pull["number"])
        method = given.get("merge_method", "merge")
        require(method in ("merge", "squash", "rebase"))
        can = issue["state"] == "open" and not pull["draft"] and not pull["blocked"]
        require(can, 405, "Pull Request is not mergeable")
        moved = "Head branch was modified. Review and try the merge again."
        require(given.get("sha", head) == head, 409, moved)
        parents = "-p", pull["base"], *(("-p", head) if method == "merge" else ())
        title, more = given.get("commit_title", issue["title"]), given.get("commit_message")
        message = f"{title}\n\n{issue['body'] if more is None else more}"
        commit = self.git("commit-tree", self._merged_tree(pull), *parents, stdin=message)
        self.git("update-ref", f"refs/heads/{pull['base']}", commit)
        pull["merged_head"], issue["state"] = head, "closed"
        prose = re.sub(r"(?ms)^(`{3,})[^`\n]*\n.*?^\1`*$", "", issue["body"] or "")
        for number in map(int, _CLOSES.findall(f"{prose}\n{message}")):
            self.issues.get(number, {})["state"] = "closed"
        return web.json_response({"sha": commit, "merged": True, "message": "Merged"})

    def _list_check_runs(self, request, given):
        runs = self.check_runs.get(request.match_info["ref"], {})
        return self._page(request, list(runs.values()), "check_runs")

    def _get_status(self, request, given):
        statuses = self.statuses.get(request.match_info["ref"], [])
        states = {each["state"] for each in statuses}
        state = "success" if states == {"success"} else "pending"  # With none at all, too.
        state = "failure" if states & {"error", "failure"} else state
        return self._page(request, statuses, "statuses", state=state)

    def _get_content(self, request, given):
        assert request.headers["Accept"] == _RAW
        place = f"{given.get('ref', 'HEAD')}:{request.match_info['path']}"
        return web.Response(
            text=self._read_git("cat-file", "blob", place, refusal=(404, "Not Found"))
        )

    def _list_refs(self, request, given):
        refs = map(str.split, self._read_git("show-ref").splitlines())
        start = f"refs/{request.match_info['ref']}"
        found = [{"ref": ref, "object": {"sha": sha}} for sha, ref in refs if ref.startswith(start)]
        return web.Response(text=json.dumps(found), content_type="application/json")

    def _create_tree(self, request, given):
        lines = []
        for entry in given["tree"]:
            require(entry.keys() == {"path", "mode", "type", "content"})
            blob = self.git("hash-object", "-w", "--stdin", stdin=entry["content"])
            lines.append(f"{entry['mode']} {entry['type']} {blob}\t{entry['path']}")
        return web.json_response({"sha": self.git("mktree", stdin="\n".join(lines))}, status=201)

    def _create_commit(self, request, given):
        refusal = 422, "Tree SHA does not exist"
        sha = self.git("commit-tree", given["tree"], stdin=given["message"], refusal=refusal)
        return web.json_response({"sha": sha}, status=201)

    def _create_ref(self, request, given):
        ref, sha = given["ref"], given["sha"]
        require(ref.startswith("refs/") and ref.count("/") >= 2)
        self.git("update-ref", ref, sha, "", refusal=(422, "Reference already exists"))
        return web.json_response({"ref": ref, "object": {"sha": sha}}, status=201)

    def _delete_ref(self, request, given):
        ref = f"refs/{request.match_info['ref']}"
        self.git("show-ref", "--verify", ref, refusal=(422, "Reference does not exist"))
        self.git("update-ref", "-d", ref)
        return web.Response(status=204)
