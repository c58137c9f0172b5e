"""One Postgres role for each service, which owns its schema and can see into no other."""

from collections.abc import Mapping
from urllib.parse import urlsplit

import asyncpg

from tailrace_cli.services import WITH_SCHEMAS

# It can be run again, which is how a password is changed.
_ROLE = """
DO $$ BEGIN
    IF to_regrole('{role}') IS NULL THEN CREATE ROLE {role} LOGIN; END IF;
    EXECUTE format('GRANT CONNECT, TEMPORARY ON DATABASE %I TO {role}', current_database());
END $$;
ALTER ROLE {role} PASSWORD {password};
GRANT {role} TO CURRENT_USER;
CREATE SCHEMA IF NOT EXISTS {schema} AUTHORIZATION {role};
"""


def roles_sql(passwords: Mapping[str, str], *, pgvector: bool = False) -> str:
    """For the database's owner to run. Each service's password is given as an SQL expression."""
    statements = ["REVOKE CREATE ON SCHEMA public FROM PUBLIC;\n"]
    for service in WITH_SCHEMAS:
        role, password = role_of(service), passwords[service]
        statements.append(_ROLE.format(role=role, schema=service, password=password))
    if pgvector:
        statements.append("\nCREATE EXTENSION IF NOT EXISTS vector;\n")
    return "".join(statements)


def role_of(service: str) -> str:
    return f"tailrace_{service}"


def url_as(service: str, password: str, url: str) -> str:
    parts = urlsplit(url)
    address = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=f"{role_of(service)}:{password}@{address}").geturl()


async def create_roles(url: str, passwords: Mapping[str, str], *, pgvector: bool = False) -> None:
    quoted = {
        service: "'{}'".format(each.replace("'", "''")) for service, each in passwords.items()
    }
    db = await asyncpg.connect(url)
    try:
        # Where the extension is not installed, the memory service says so.
        available = "SELECT true FROM pg_available_extensions WHERE name = 'vector'"
        await db.execute(roles_sql(quoted, pgvector=pgvector and await db.fetchval(available)))
    finally:
        await db.close()
