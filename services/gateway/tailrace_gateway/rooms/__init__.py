"""Rooms. Their record is in Postgres, and each turn of an agent is an ordinary run."""
