"""The walk's requests for MCP, A2A and AG-UI. An agent's name is no secret; ids are in the body."""

import pytest
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher

from tailrace_gateway.mcp_tools import RUN_TOOLS
from tests.identity.estate import AGENT, ASKING, IN_BODY, USER, Request


def door_requests(route, ids, own_url):
    values = (AGENT.name,) if "{agent}" in route.path else ()
    if route.path.endswith("/agent-card.json"):
        return [Request(route, values, {}, None)]
    if route.path == "/mcp":
        calls = [{"name": tool.name, "arguments": {"run_id": IN_BODY}} for tool in RUN_TOOLS]
        return [
            Request(route, (run,), {"wait": 0}, _rpc("tools/call", params))
            for run in ids["/v1/runs/{id}"]
            for params in calls
        ]
    if route.path == "/a2a":
        return [Request(route, run, {}, body) for run, body in _a2a_calls(ids, own_url)]
    if route.path == "/a2a/{agent}":  # The same door.
        get = _rpc("GetTask", {"id": IN_BODY})
        return [Request(route, (*values, ids["/v1/runs/{id}"][0]), {}, get)]
    if route.path.startswith("/ag-ui"):
        body = {
            "threadId": "t",
            "runId": "r",
            "messages": [{"id": "m", "role": "user", "content": "Hi."}],
        }
        # No runner is up, so only a deadline ends the stream.
        start = {"forwardedProps": {"tailrace/task": {"user": USER, "timeout": 0.01}}}
        resume = {"resume": [{"interruptId": f"{IN_BODY}.1", "status": "resolved", "payload": "A"}]}
        return [
            Request(route, values, {}, body | start),
            Request(route, (*values, *ids["/v1/approvals/{id}"]), {}, body | resume),
        ]
    return []


def _rpc(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def _a2a_calls(ids, own_url):
    """Streams are asked for of the run that has ended, since no other would end."""
    (ended, waiting), [asking] = ids["/v1/runs/{id}"], ids[ASKING]
    message = {"messageId": "m", "taskId": IN_BODY, "role": "ROLE_USER", "parts": [{"text": "A"}]}
    reply = {"message": message, "configuration": {"returnImmediately": True}}
    task, push = {"id": IN_BODY}, {"taskId": IN_BODY, "id": "p"}
    samples = {
        "SendMessage": ((asking,), reply),
        "SendStreamingMessage": ((ended,), reply),
        "GetTask": ((ended,), task),
        "ListTasks": ((), {"includeArtifacts": True}),
        "CancelTask": ((waiting,), task),
        "CreateTaskPushNotificationConfig": ((waiting,), push | {"url": f"{own_url}/nothing"}),
        "GetTaskPushNotificationConfig": ((waiting,), push),
        "ListTaskPushNotificationConfigs": ((waiting,), {"taskId": IN_BODY}),
        "DeleteTaskPushNotificationConfig": ((waiting,), push),
        "SubscribeToTask": ((ended,), task),
        "GetExtendedAgentCard": ((), {}),
    }
    if missing := JsonRpcDispatcher.METHOD_TO_MODEL.keys() - samples.keys():
        pytest.fail(f"Add {missing} to {__name__}._a2a_calls.")
    return [(run, _rpc(method, params)) for method, (run, params) in samples.items()]
