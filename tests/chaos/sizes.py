import pytest


def sized(names, *, short, **full):
    """Parametrize a scenario: `short` runs in `make test`, and the others only in `make chaos`."""

    def form(name, values, *marks):
        return pytest.param(*(values if "," in names else [values]), id=name, marks=marks)

    slow = pytest.mark.slow, pytest.mark.timeout(3600)
    forms = [form(name, values, *slow) for name, values in full.items()]
    return pytest.mark.parametrize(names, [form("short", short, pytest.mark.timeout(300)), *forms])
