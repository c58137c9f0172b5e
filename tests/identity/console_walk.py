"""Every page and form of the console, with acme's ids and a stranger's session."""

import re

from tailrace_gateway.console.door import PAGES
from tests.console.test_pages import visitor
from tests.identity.estate import AGENT, CONTENT, USER

_ROUTE_FOR = {"inbox": "approvals"}
_QUERY = f"?user={USER}&name={USER}&in=acme-notes&id=acme-memo&q=private&step=1"
_FORM = {"decision": "deny", "outcome": "fail", "message": "More.", "text": "Another."}
_FORM |= {"user": USER, "confirmation": USER, "tenant": "acme", "agent": AGENT.name}


def _paths(page, ids):
    if "{" not in page.path:
        return [page.path]
    section, parameter = page.path.split("/")[1:3]
    route = f"/v1/{_ROUTE_FOR.get(section, section)}/{parameter}"
    named = [AGENT.name] if section == "agents" else ids[route]
    return [re.sub("{.*?}", "1", page.path.replace(parameter, each, 1)) for each in named]


async def shows_nothing(stack, token, ids, private):
    stranger = await visitor(stack, token)
    for page in (page for page in PAGES if page.path != "/sign-out"):
        for path in _paths(page, ids):
            form = _FORM | {"csrf": stranger.csrf} if page.method == "POST" else None
            answer = await stranger.send(page.method, path + _QUERY, form)
            assert answer.status < 500 and "sign-in" not in (answer.to or ""), (page, answer.said)
            told = [word for word in private if word in answer.page and word not in path + _QUERY]
            assert not told, (page, answer.said)


async def shows_its_owner(stack, token, ids):
    """Or a stranger might see nothing only because the address was wrong."""
    owner, seen = await visitor(stack, token), ""
    for page in (page for page in PAGES if page.method == "GET" and "{" in page.path):
        answer = await owner.get(_paths(page, ids)[0] + _QUERY)
        assert answer.status < 300, (page, answer.said)
        seen += answer.page
    assert CONTENT in seen
