import json

from hypothesis import strategies as st

from tailrace_schemas.task import TASK_REQUESTED

TRACE = f"00-{'a' * 32}-{'1' * 16}-01"
ATTRIBUTES = {"specversion": "1.0", "id": "t-1", "source": "/shop", "type": TASK_REQUESTED}
STRUCTURED = {"content-type": "application/cloudevents+json"}
BINARY = {f"ce-{name}": value for name, value in ATTRIBUTES.items()}

_TEXT = st.text() | st.text('[]{}"\\,:')
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=8,
)


def event(**fields):
    return json.dumps({**ATTRIBUTES, "data": {"agent": "support", "input": "hi"}} | fields).encode()
