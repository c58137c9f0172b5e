"""Where settings come from, and what a mistake in them says."""

import json
import re
import traceback
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tailrace import config
from tailrace.config import RunnerConfig, Settings
from tailrace.config_loader import load_settings
from tailrace.errors import ConfigError
from tailrace.project import project_root

SAMPLE = """\
app = "agents"  # café

[models.smart]
api = "openai-chat"
model = "my-model"
price = { input = "3.00", output = 15 }

[tenants.acme]
budget = { usd = "100", per = "month" }

[tenants.acme-eu]
"""
MODEL = '[models.m]\napi = "anthropic"\nmodel = "x"\n'
SECRET = "hunter2-sk-live"
MANUAL = Path(__file__).parents[2] / "docs" / "configuration.md"


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "tailrace.toml"


def write_dev_state(folder, **values):
    (folder / ".tailrace").mkdir()
    (folder / ".tailrace" / "settings.json").write_text(json.dumps({"tenants": {}, **values}))


def mistake(**overrides):
    with pytest.raises(ConfigError) as caught:
        load_settings(**overrides)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return caught.value.message


def test_no_file_is_needed(tmp_path):
    assert load_settings() == Settings()
    assert project_root() == tmp_path


def test_each_source_overrides_those_below_it(file, monkeypatch):
    assert load_settings().gateway.port == 8080
    write_dev_state(file.parent, gateway={"port": 1})
    assert load_settings().gateway.port == 1
    file.write_text('[gateway]\nport = 2\nhost = "kept"')
    assert load_settings().gateway.port == 2
    monkeypatch.setenv("TAILRACE_GATEWAY__PORT", "3")
    assert load_settings().gateway.port == 3
    gateway = load_settings(gateway={"port": 4}).gateway
    assert (gateway.port, gateway.host) == (4, "kept")


def test_a_section_object_overrides_only_what_it_sets(file):
    file.write_text("[runner]\nslots = 2\ndrain = 3")
    runner = load_settings(runner=RunnerConfig(slots=5)).runner
    assert (runner.slots, runner.drain) == (5, 3)


def test_the_file_is_the_named_one_or_else_the_nearest(file, monkeypatch):
    file.write_text('app = "outer"')
    inner = file.parent / "a" / "b"
    inner.mkdir(parents=True)
    monkeypatch.chdir(inner)
    assert (load_settings().app, project_root()) == ("outer", file.parent)

    (inner / "other.toml").write_text('app = "named"')
    monkeypatch.setenv("TAILRACE_CONFIG", "other.toml")
    assert (load_settings().app, project_root()) == ("named", inner)
    assert load_settings(file).app == "outer"

    monkeypatch.setenv("TAILRACE_CONFIG", "absent.toml")
    assert "TAILRACE_CONFIG is absent.toml, which is not a file" in mistake()


def test_the_environment_reaches_every_kind_of_key(file, monkeypatch):
    file.write_text(SAMPLE)
    monkeypatch.setenv("TAILRACE_TENANTS__ACME__TOKEN", "12345")
    monkeypatch.setenv("TAILRACE_TENANTS__ACME_EU__TOKEN", '["text"]')
    monkeypatch.setenv("TAILRACE_TENANTS__ACME__BUDGET__ALERTS", "[90]")
    monkeypatch.setenv("TAILRACE_TENANTS__NEW", '{"max_running": 7}')
    tenants = load_settings().tenants
    assert tenants["acme"].token.get_secret_value() == "12345"
    assert tenants["acme-eu"].token.get_secret_value() == '["text"]'
    assert (tenants["acme"].budget.usd, tenants["acme"].budget.alerts) == ("100.00", (90,))
    assert tenants["new"].max_running == 7


def test_unrelated_and_empty_variables_are_ignored(monkeypatch):
    for name in ("NATS_SERVER", "URL", "TOKEN", "GATEWAY_PORT", "GATEWAY_SERVICE_HOST"):
        monkeypatch.setenv(f"TAILRACE_{name}", "anything")
    monkeypatch.setenv("TAILRACE_NATS_URL", "")
    assert load_settings() == Settings()


def test_a_removed_tenant_loses_its_dev_token(file):
    file.write_text("[tenants.acme]")
    write_dev_state(file.parent, tenants={"acme": {"token": "a"}, "gone": {"token": "b"}})
    tenants = load_settings().tenants
    assert {name: t.token.get_secret_value() for name, t in tenants.items()} == {"acme": "a"}


def test_a_file_saved_by_windows_reads_the_same(file):
    file.write_text(SAMPLE)
    expected = load_settings()
    file.write_text(SAMPLE, encoding="utf-8-sig", newline="\r\n")
    assert load_settings() == expected
    for encoding in ("utf-16", "cp1252"):
        file.write_text(SAMPLE, encoding=encoding)
        assert "line 1 is not UTF-8. Save the file as UTF-8" in mistake()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('ap = "agents"', "ap is not a setting. Did you mean app?"),
        ("[tenant.acme]", "tenant is not a setting. Did you mean tenants?"),
        ("[tenants.a]\nbudgte = 1", "tenants.a.budgte is not a setting. Did you mean budget?"),
        ('[tenants.a]\napp = "x"', "tenants.a.app is not a setting. Move it above"),
        ("slots = 3", "slots is not a setting. Move it under [runner]."),
        ("[runner]\nzzz = 1", "runner.zzz is not a setting. The keys here are: slots,"),
        (f'{MODEL}api_key = "{SECRET}"', "api_key is not a setting. Did you mean api_key_env?"),
        (f'{MODEL}api_key_env = "{SECRET}"', "api_key_env must name an environment variable"),
        (f'{MODEL}base_url = "localhost:80"', "models.m.base_url must be a URL"),
        ('[models.m]\napi = "openai"\nmodel = "x"', "api must be 'anthropic', "),
        ('[models.m]\napi = "anthropic"', "models.m.model is missing. Add it."),
        ('[tenants.a]\nbudget = { usd = "$5" }', 'write it like "0.50"'),
        ("[tenants.a]\nbudget = 5", "tenants.a.budget must be a table"),
        ("[tenants.a.budget]\nusd = 5\nalerts = [1, 200]", "alerts[1] must be less than or equal"),
        ('[tenants."A b"]', 'tenants."A b" is not a valid name. Use up to 48 lower-case'),
        ("[tenants.a]\ntoken = 5", "tenants.a.token must be text"),
        ('[tenants.a]\ntoken = ""', "tenants.a.token must be printable ASCII"),
        ('[runner]\ndrain = "5s"', "runner.drain must be a number, with no unit"),
        ("[runner]\nslots = 0", "runner.slots must be greater than 0"),
        ("[runner]\nslots = true", "runner.slots must be a number"),
        ("[runner]\ndrain = inf", "runner.drain must be a finite number"),
        ('app = "agents.py"', "app must be a module's name"),
        ('app = "a"\n[pools.p]\napp = "b"', "app cannot be used with [pools]"),
        (
            '[tenants.acme]\n[pools.p]\napp = "b"\ntenants = ["acne"]',
            "pools.p.tenants names acne, which is not a tenant. Did you mean acme?",
        ),
        (
            f'[tenants.a]\ntoken = "{SECRET}"\n[tenants.b]\ntoken = "{SECRET}"',
            "tenants.b.token is the same as tenants.a.token",
        ),
        (
            f'operator_token = "{SECRET}"\n[tenants.a]\ntoken = "{SECRET}"',
            "tenants.a.token is the same as operator_token",
        ),
        (f'postgres_url = "mysql://me:{SECRET}@db"', "postgres_url must be a URL"),
        (f'app = "a"\noperator_token = {SECRET}', "Invalid value (at line 2, column 18)"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(file, text, expected):
    file.write_text(text)
    message = mistake()
    assert message.startswith(f"{file}: ")
    assert expected in message


def test_every_mistake_is_reported_with_its_own_source(file, monkeypatch):
    file.write_text("[runner]\nslots = 0\ndrain = 1")
    monkeypatch.setenv("TAILRACE_RUNNER__DRAIN", "soon")
    monkeypatch.setenv("TAILRACE_TENANT__ACME__TOKEN", SECRET)
    sources = {line.partition(": ")[0] for line in mistake(gateway={"prot": 1}).splitlines()}
    variables = {"TAILRACE_RUNNER__DRAIN", "TAILRACE_TENANT__ACME__TOKEN"}
    assert sources == {str(file), "load_settings()", *variables}


def test_a_table_in_the_environment_must_be_json(monkeypatch):
    monkeypatch.setenv("TAILRACE_TENANTS__ACME", SECRET)
    assert "TAILRACE_TENANTS__ACME: tenants.acme is a table or a list" in mistake()


def test_damaged_dev_state_is_named(file):
    write_dev_state(file.parent, tenants=None)
    assert "settings.json is damaged" in mistake()


KEYS = sorted(
    {
        name
        for section in vars(config).values()
        if isinstance(section, type) and issubclass(section, BaseModel)
        for name in section.model_fields
    }
)
VALUES = [
    "1",
    "-1",
    "nan",
    "1e400",
    "true",
    '"x"',
    '""',
    "[]",
    "[{}]",
    "{}",
    "1979-05-27",
    "9" * 30,
]
paths = st.lists(st.sampled_from([*Settings.model_fields] * 4 + KEYS), min_size=1, max_size=4)
lines = st.builds("{} = {}".format, paths.map(".".join), st.sampled_from(VALUES))


@hypothesis_settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(lines, max_size=3).map("\n".join).map(str.encode) | st.binary())
def test_any_file_is_read_or_explained(file, content):
    file.write_bytes(content)
    try:
        assert isinstance(load_settings(), Settings)
    except ConfigError as error:
        assert all(line.startswith(f"{file}: ") for line in error.message.split("\n"))


def test_the_manual_has_every_key_and_its_examples_load(file):
    manual = MANUAL.read_text()
    assert [key for key in KEYS if not re.search(rf"[`.\[]{key}[`.\]]", manual)] == []
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        file.write_text(example)
        assert load_settings() != Settings()
