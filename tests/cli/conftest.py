from tests.client.stack import stack  # noqa: F401
