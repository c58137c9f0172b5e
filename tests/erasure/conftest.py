from tests.memory.conftest import provider, settings_overrides  # noqa: F401
