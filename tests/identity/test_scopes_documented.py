"""The manual's table of scopes is the code's."""

import re

from tailrace_gateway.web import ROUTES
from tailrace_schemas import scopes
from tailrace_schemas.identity import BUILT_IN_ROLES
from tests.gateway.kit import REPOSITORY


def table():
    """Each scope, with the roles that are marked as having it."""
    section = (REPOSITORY / "docs/security.md").read_text().partition("| Scope |")[2]
    head, _, *rows = section.partition("\n\n")[0].splitlines()
    roles = re.findall(r"`(\w+)`", head)
    cells = (row.split("|")[1:-1] for row in rows)
    return {
        scope: {role for role, mark in zip(roles, marks, strict=True) if mark.strip()}
        for named, _, *marks in cells
        for scope in re.findall(r"`(\S+)`", named)
    }


def scopes_in_the_code():
    """A handler may ask for more than its route does, so the source is read too."""
    sources = (REPOSITORY / folder for folder in ("services/gateway", "schemas"))
    text = "".join(file.read_text() for folder in sources for file in folder.rglob("*.py"))
    named = set(re.findall(r'"([a-z]+:[a-z]+)"', text))
    return named | {route.scope for route in ROUTES} - {None, scopes.ANY}


def test_every_scope_is_listed_with_the_roles_that_have_it():
    roles = {role: held for role, held in BUILT_IN_ROLES.items() if role != "admin"}
    expected = {
        scope: {role for role, held in roles.items() if not scopes.missing(held, [scope])}
        for scope in scopes_in_the_code()
    }
    assert table() == expected
