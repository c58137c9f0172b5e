"""The walk's requests for A2A and AG-UI. An agent's name is no secret, and ids are in the body."""

from tests.identity.estate import AGENT, USER, Request

# In their 0.3 names, which need no header.
_METHODS = "tasks/get", "tasks/cancel", "tasks/pushNotificationConfig/list"


def door_requests(route, ids):
    values = (AGENT.name,) if "{agent}" in route.path else ()
    if route.path.endswith("/agent-card.json"):
        return [Request(route, values, {}, None)]
    if route.path.startswith("/a2a"):
        calls = [{"method": m, "params": {"id": r}} for m in _METHODS for r in ids["/v1/runs/{id}"]]
        return [Request(route, values, {}, {"jsonrpc": "2.0", "id": 1} | each) for each in calls]
    if route.path.startswith("/ag-ui"):
        body = {
            "threadId": "t",
            "runId": "r",
            "messages": [{"id": "m", "role": "user", "content": "Hi."}],
            # No runner is up, so only a deadline ends the stream.
            "forwardedProps": {"tailrace/task": {"user": USER, "timeout": 0.01}},
        }
        return [Request(route, values, {}, body)]
    return []
