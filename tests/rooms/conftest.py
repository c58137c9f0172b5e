from tests.rooms.kit import people  # noqa: F401
