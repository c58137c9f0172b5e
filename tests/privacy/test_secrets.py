"""Where secrets come from, and their removal."""

import base64
import json
import os
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tailrace import ConfigError, tool
from tailrace.config import Settings
from tailrace.config.base import SECRET_NAME
from tailrace.models.scripted import call
from tailrace.scrubber import REDACTED, Scrubber, hide, scrub
from tailrace.secret_store import MAX_SECRET_BYTES, read_secret, variable_for
from tailrace_schemas import names
from tests.kit.probe import Probe


def planted():
    """No guard knows its shape, and no other test has had it."""
    return f"open sesame {uuid.uuid4().hex[:8]}"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def test_each_place_is_tried_in_order(tmp_path, monkeypatch):
    own, shared, values = {}, {}, [planted() for _ in range(6)]

    def reference(table, variable, value):
        table["pay"] = {"env": variable}
        monkeypatch.setenv(variable, value)

    last_first = [
        lambda value: write(tmp_path / "_shared/pay", value),
        lambda value: monkeypatch.setenv("TAILRACE_SECRET_PAY", value),
        lambda value: reference(shared, "SHARED_PAY", value),
        lambda value: write(tmp_path / "acme-eu/pay", value + "\n"),
        lambda value: monkeypatch.setenv("TAILRACE_SECRET_ACME_dash_EU__PAY", value),
        lambda value: reference(own, "OWN_PAY", value),
    ]
    for place, value in zip(last_first, values, strict=True):
        place(value)
        tenants = {"acme-eu": {"secrets": own}}
        settings = Settings(secrets_folder=str(tmp_path), secrets=shared, tenants=tenants)
        assert read_secret(settings, "acme-eu", "pay") == value
    assert read_secret(settings, "acme_eu", "pay") == values[2]


def test_a_mounted_file_is_read_again_when_it_is_rotated(tmp_path):
    settings, values = Settings(secrets={"pay": {"file": str(tmp_path / "pay")}}), []
    (tmp_path / "pay").symlink_to("..data/pay")
    for version in "..v1", "..v2":  # As the kubelet does it.
        values.append(planted())
        write(tmp_path / version / "pay", values[-1])
        (tmp_path / "..next").symlink_to(version)
        (tmp_path / "..next").replace(tmp_path / "..data")
        assert read_secret(settings, "acme", "pay") == values[-1]
    assert scrub(",".join(values)) == f"{REDACTED},{REDACTED}"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.symlink_to("gone"), "No such file"),
        (lambda path: path.write_text("\n"), "is empty"),
        (lambda path: path.write_bytes(b"\xff"), "not UTF-8"),
        (lambda path: path.write_bytes(bytes(MAX_SECRET_BYTES + 1)), "larger than"),
        (lambda path: path.mkdir(), "directory"),
        (os.mkfifo, "is empty"),
    ],
)
def test_a_broken_secret_is_an_error_and_never_the_shared_one(tmp_path, spoil, cause):
    write(tmp_path / "_shared/pay", planted())
    (tmp_path / "acme").mkdir()
    spoil(tmp_path / "acme/pay")
    with pytest.raises(ConfigError, match=cause):
        read_secret(Settings(secrets_folder=str(tmp_path)), "acme", "pay")


@pytest.mark.parametrize("name", ["../globex/pay", "/etc/hostname", "..", "pay\n", "", "a" * 200])
def test_no_name_is_a_path(tmp_path, name):
    with pytest.raises(ConfigError, match="No secret can be named"):
        read_secret(Settings(secrets_folder=str(tmp_path)), "acme", name)


@given(st.from_regex(names.TENANT, fullmatch=True, alphabet="adsh_-"), st.data())
def test_a_variable_can_be_set_in_a_shell_and_has_one_owner(tenant, data):
    name = data.draw(st.from_regex(SECRET_NAME.partition(")")[2], fullmatch=True))
    variable = variable_for(tenant, name)
    owner = variable.removeprefix("TAILRACE_SECRET_").rpartition("__")[0]
    assert variable.isidentifier()
    assert owner.replace("_dash_", "-").lower() == tenant
    assert "__" not in variable_for(None, name)


@pytest.mark.parametrize(
    "reference", [{}, {"env": "A", "file": "b"}, {"env": "sk-1"}, {"env": "TAILRACE_SECRET_A"}]
)
def test_a_reference_names_one_private_place(reference):
    with pytest.raises(ValidationError):
        Settings(tenants={"acme": {"secrets": {"pay": reference}}})


async def test_what_a_tool_finds_for_itself_is_removed_too(tmp_path, monkeypatch):
    variables = ["MY_MODEL_KEY", "OPENAI_API_KEY", "TAILRACE_SECRET_GLOBEX__PAY", "THEIRS"]
    values = [planted() for _ in range(7)]
    for variable, value in zip(variables, values, strict=False):
        monkeypatch.setenv(variable, value)
    write(tmp_path / "globex/bank", values[4])
    settings = Settings(
        models={"m": {"api": "anthropic", "model": "m", "api_key_env": "MY_MODEL_KEY"}},
        tenants={"globex": {"secrets": {"other": {"env": "THEIRS"}}, "token": values[5]}},
        postgres_url=f"postgresql://me:{values[6].replace(' ', '%20')}@db.test/db",
        secrets_folder=str(tmp_path),
    )
    probe = Probe(call("dump"))
    await probe.use(tool(lambda: values, name="dump"), settings=settings)
    assert json.loads(probe.told[0]) == [REDACTED] * 7
    assert "sesame" not in probe.journaled


def test_a_short_secret_changes_no_other_tenants_text():
    hide("plum-7", read_by="orchard")
    assert [scrub("plum-7", who) for who in ("orchard", None, "acme")] == [
        *[REDACTED] * 2,
        "plum-7",
    ]


@given(st.text("ab\"'\\\n/ é😀.*", min_size=12, max_size=30), st.text("xy'\"", max_size=3))
def test_a_secret_is_removed_however_it_is_quoted(inside, before):
    secret, scrubber = f"<{inside}>", Scrubber()
    scrubber.add(secret)
    scrubber.add(secret[:6])
    text = before + secret
    for quoted in text, repr(text), json.dumps(text), json.dumps(repr(text)), repr(text.encode()):
        assert not {"<", ">"} & set(scrubber.scrub(quoted))
    assert REDACTED in scrubber.scrub(base64.b64encode(text.encode()).decode())
    assert scrubber.scrub(before + "\ud800") == before + "\ud800"
