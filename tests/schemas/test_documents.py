import json
import re
from datetime import UTC, datetime
from pathlib import Path

import jsonschema_rs
import msgspec
import pytest
from msgspec import inspect

from tailrace_schemas import subjects
from tailrace_schemas.documents import documents
from tailrace_schemas.errors import ErrorCode, Problem
from tailrace_schemas.events import FACT_TYPES, TEXT_DELTA, Event
from tailrace_schemas.facts import TextDelta
from tailrace_schemas.ledger import BUDGET_ALERT, AlertEvent
from tailrace_schemas.task import RunBudget, Task
from tests.schemas.samples import TRACE, event

GENERATED = Path(__file__).parents[2] / "schemas/generated"
NOW = datetime(2030, 1, 1, tzinfo=UTC)
DOCUMENTS = {name: json.loads(text) for name, text in documents().items()}
ASYNCAPI = DOCUMENTS["asyncapi.json"]


def example(kind):
    """A value of this type with every optional part filled in."""
    match kind:
        case inspect.StructType() | inspect.DataclassType():
            return kind.cls(**{field.name: example(field.type) for field in kind.fields})
        case inspect.Metadata():
            return example(kind.type)
        case inspect.UnionType():
            return example(next(t for t in kind.types if not isinstance(t, inspect.NoneType)))
        case inspect.VarTupleType():
            return (example(kind.item_type),)
        case inspect.DictType():
            return {"a": example(kind.value_type)}
        case inspect.LiteralType():
            return kind.values[0]
        case inspect.EnumType():
            return next(iter(kind.cls))
    return {
        inspect.StrType: "1",
        inspect.IntType: 1,
        inspect.FloatType: 1.5,
        inspect.BoolType: True,
        inspect.DateTimeType: NOW,
        inspect.DateType: NOW.date(),
        inspect.BytesType: b"1",
        inspect.AnyType: {"a": [None]},
    }[type(kind)]


def on_the_wire(value):
    return json.loads(msgspec.json.encode(value))


def in_asyncapi(event_type):
    components = ASYNCAPI["components"]
    return components["messages"][event_type]["payload"] | {"components": components}


def validators(file_name, event_type):
    return [
        jsonschema_rs.validator_for(schema, validate_formats=True)
        for schema in (DOCUMENTS[file_name], in_asyncapi(event_type))
    ]


def test_the_generated_files_are_current():
    on_disk = {path.name: path.read_text() for path in GENERATED.iterdir()}
    assert on_disk == documents(), "run: python -m tailrace_schemas.documents"


@pytest.mark.parametrize("event_type", FACT_TYPES)
def test_each_journal_event_fits_its_schema(event_type):
    fact = example(inspect.type_info(FACT_TYPES[event_type]))
    blank = example(inspect.type_info(Event))
    real = on_the_wire(
        msgspec.structs.replace(blank, type=event_type, data=fact, specversion="1.0")
    )
    without_tenant = {name: value for name, value in real.items() if name != "tenant"}
    for validator in validators("events.schema.json", event_type):
        validator.validate(real)
        assert not validator.is_valid(real | {"data": []})
        assert not validator.is_valid(real | {"type": "other"})
        assert not validator.is_valid(without_tenant)


def test_a_task_fits_its_schema():
    task = Task("support", {"a": 1}, "u", "s", "p", [1], RunBudget("0.10"), 5)
    real = json.loads(event(data=on_the_wire(task), traceparent=TRACE))
    for validator in validators("task.schema.json", real["type"]):
        validator.validate(real)
        assert not validator.is_valid(real | {"data": {"agent": "a.b", "input": 1}})
        assert not validator.is_valid(real | {"source": "a b"})


def test_an_alert_fits_its_schema():
    real = on_the_wire(example(inspect.type_info(AlertEvent)))
    validator = jsonschema_rs.validator_for(in_asyncapi(BUDGET_ALERT))
    validator.validate(real)
    assert not validator.is_valid(real | {"data": {}})


def test_a_piece_of_text_fits_its_schema():
    blank = example(inspect.type_info(Event))
    real = on_the_wire(blank) | {"type": TEXT_DELTA, "specversion": "1.0"}
    validator = jsonschema_rs.validator_for(in_asyncapi(TEXT_DELTA))
    validator.validate(real | {"data": on_the_wire(TextDelta(0, "Hello"))})
    assert not validator.is_valid(real)


def test_a_problem_fits_its_schema():
    real = on_the_wire(Problem("about:blank", "Too large", 413, "Why.", ErrorCode.TOO_LARGE))
    validator = jsonschema_rs.validator_for(DOCUMENTS["problem.schema.json"])
    validator.validate(real)
    assert not validator.is_valid(real | {"code": "other"})


def test_asyncapi_describes_every_subject_of_a_tenant():
    channels = ASYNCAPI["channels"].values()
    assert {channel["address"] for channel in channels} == {
        value
        for name, value in vars(subjects).items()
        if name.isupper() and str(value).startswith(f"{subjects.TENANT_PREFIX}.")
    }
    for channel in channels:
        assert re.findall(r"{(\w+)}", channel["address"]) == list(channel["parameters"])
    for reference in re.findall(r'"\$ref": "#/(.*?)"', json.dumps(ASYNCAPI)):
        target = ASYNCAPI
        for step in reference.split("/"):
            target = target[step]
        assert target
