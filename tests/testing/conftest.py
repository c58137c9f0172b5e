from tests.kit.conftest import _empty_folder, provider, tenant  # noqa: F401
