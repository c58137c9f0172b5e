"""JSON Schema and AsyncAPI documents, generated from the types that go on the wire.

`python -m tailrace_schemas.documents`, in a checkout, rewrites schemas/generated/.
"""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from tailrace_schemas import names, subjects
from tailrace_schemas.cloudevent_attributes import MAX_IDENTITY_BYTES, REQUIRED
from tailrace_schemas.conversation import JsonSchema
from tailrace_schemas.errors import Problem
from tailrace_schemas.events import (
    APPROVAL_TYPES,
    CONTENT_TYPE,
    FACT_TYPES,
    FORMAT_VERSION,
    RESULT_TYPES,
    TEXT_DELTA,
    Event,
)
from tailrace_schemas.facts import TextDelta
from tailrace_schemas.ledger import BUDGET_ALERT, AlertEvent
from tailrace_schemas.task import TASK_REQUESTED, Task

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_IN_DEFS = "#/$defs/{name}"
_IN_COMPONENTS = "#/components/schemas/{name}"

# For an alert this is the whole event; for the others, the event's data.
_TYPES = {TASK_REQUESTED: Task, **FACT_TYPES, TEXT_DELTA: TextDelta, BUDGET_ALERT: AlertEvent}


def documents() -> dict[str, str]:
    """The text of each document, by its file name."""
    contents = {
        "task.schema.json": _json_schema("A Tailrace task", [TASK_REQUESTED]),
        "events.schema.json": _json_schema("An event in a Tailrace run's journal", FACT_TYPES),
        "problem.schema.json": {"$schema": _DIALECT, **msgspec.json.schema(Problem)},
        "asyncapi.json": _asyncapi(),
    }
    return {name: json.dumps(content, indent=2) + "\n" for name, content in contents.items()}


def _json_schema(title: str, event_types: Iterable[str]) -> JsonSchema:
    return {
        "$schema": _DIALECT,
        "title": title,
        "oneOf": [{"$ref": _IN_DEFS.format(name=name)} for name in event_types],
        "$defs": _definitions(event_types, _IN_DEFS),
    }


def _definitions(event_types: Iterable[str], ref_template: str) -> dict[str, JsonSchema]:
    """A schema named for each event type, and the schemas that those refer to."""
    data_types = {name: _TYPES[name] for name in event_types}
    references, definitions = msgspec.json.schema_components(
        data_types.values(), ref_template=ref_template
    )
    if data_types.keys() & FACT_TYPES.keys():
        envelope = msgspec.json.schema(Event)["$defs"]["Event"]
        dataref = {
            "type": "string",
            "description": "On NATS, in place of data too large for a message: its HTTP path.",
        }
        definitions["Event"] = {
            **envelope,
            "properties": {**envelope["properties"], "dataref": dataref},
            "required": [name for name in Event.__struct_fields__ if name != "data"],
            "oneOf": [{"required": ["data"]}, {"required": ["dataref"]}],
        }

    for name, data in zip(data_types, references, strict=True):
        fixed = {"specversion": {"const": "1.0"}, "type": {"const": name}, "data": data}
        if name == TASK_REQUESTED:
            definitions[name] = _task_event(fixed)
        elif name == BUDGET_ALERT:
            definitions[name] = data
        else:
            definitions[name] = {
                "allOf": [{"$ref": ref_template.format(name="Event")}],
                "properties": fixed,
            }
    return definitions


def _task_event(fixed: JsonSchema) -> JsonSchema:
    identity = {"type": "string", "minLength": 1, "maxLength": MAX_IDENTITY_BYTES}
    return {
        "description": "A CloudEvent. The same tenant, source and id name the same run.",
        "type": "object",
        "properties": {
            "id": identity,
            "source": {**identity, "format": "uri-reference"},
            "time": {"type": "string", "format": "date-time"},
            "traceparent": {"type": "string", "description": "The W3C trace that the run joins."},
            **fixed,
        },
        "required": [*REQUIRED, "data"],
    }


def _asyncapi() -> dict[str, Any]:
    channels = {
        "tasks": _channel(subjects.TASKS, "Tasks, published through JetStream.", [TASK_REQUESTED]),
        "results": _channel(
            subjects.RESULTS,
            "One result for each task. A redelivery has the same event id.",
            RESULT_TYPES.values(),
            agent=f"The agent's name, or `{names.NO_AGENT}` if the task named no valid one.",
        ),
        "progress": _channel(
            subjects.PROGRESS, "A run's events, as they happen.", FACT_TYPES, run="The run's id."
        ),
        "text": _channel(
            subjects.TEXT,
            "The model's text as it is written, if the task set `stream`. A piece may be lost.",
            [TEXT_DELTA],
            run="The run's id.",
        ),
        "approvals": _channel(
            subjects.APPROVALS, "A run waits for a person, or no longer.", APPROVAL_TYPES.values()
        ),
        "alerts": _channel(subjects.ALERTS, "A budget has reached a threshold.", [BUDGET_ALERT]),
    }
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "Tailrace",
            "version": str(FORMAT_VERSION),
            "description": "The NATS subjects that a tenant sees in its own account.",
        },
        "defaultContentType": CONTENT_TYPE,
        "channels": channels,
        # An action is what Tailrace does, so a product does the opposite.
        "operations": {
            name: {
                "action": "receive" if name == "tasks" else "send",
                "channel": {"$ref": f"#/channels/{name}"},
            }
            for name in channels
        },
        "components": {
            "messages": {
                name: {"name": name, "payload": {"$ref": _IN_COMPONENTS.format(name=name)}}
                for name in _TYPES
            },
            "schemas": _definitions(_TYPES, _IN_COMPONENTS),
        },
    }


def _channel(
    address: str, description: str, event_types: Iterable[str], **parameters: str
) -> dict[str, Any]:
    return {
        "address": address,
        "description": description,
        "parameters": {name: {"description": text} for name, text in parameters.items()},
        "messages": {name: {"$ref": f"#/components/messages/{name}"} for name in event_types},
    }


if __name__ == "__main__":
    from pathlib import Path

    folder = Path(__file__).parents[1] / "generated"
    folder.mkdir(exist_ok=True)
    for file_name, text in documents().items():
        (folder / file_name).write_text(text, encoding="utf-8")
