"""What agents remember, the documents that they search, and erasing a user."""

from starlette.responses import Response

from tailrace.errors import InvalidInput
from tailrace_gateway.console.visit import Page, View, Visit, go_to, view
from tailrace_schemas.erasure import Receipt
from tailrace_schemas.remembering import Recollections, Values
from tailrace_schemas.retrieval import CollectionList, Document, Hits

SCOPES = "user", "agent", "project"

_FOUND = 20
_AROUND = 4000


def _whose(visit: Visit) -> dict[str, str]:
    scope = asked if (asked := visit.asked("of")) in SCOPES else "user"
    name = visit.asked("name") or visit.caller.user
    return {scope: name} if name else {}


async def memories(visit: Visit) -> View:
    found = profile = None
    if whose := _whose(visit):
        question = {"query": visit.asked("q") or "", "k": _FOUND}
        found = await visit.ask(Recollections, "POST /v1/memory/recall", question, **whose)
        profile = await visit.ask(Values, "GET /v1/memory/profile", **whose)
    return view("memories", scopes=SCOPES, found=found, profile=profile)


async def forget(visit: Visit) -> Response:
    await visit.respond("POST /v1/memory/forget", {"ids": [visit.filled("id")]}, **_whose(visit))
    return go_to("memory", **{n: visit.asked(n) for n in ("of", "name", "q")}, done="forgotten")


async def documents(visit: Visit) -> View:
    collections = (await visit.ask(CollectionList, "GET /v1/collections")).collections
    name, question, found = visit.asked("in"), (visit.asked("q") or "").strip(), None
    if name and question:
        search = {"query": question}
        found = await visit.ask(Hits, "POST /v1/collections/{name}/search", search, name=name)
    return view("documents", collections=collections, found=found)


async def document(visit: Visit) -> View:
    """A cited passage, with what is around it."""
    name, which = visit.asked("in") or "", visit.asked("id") or ""
    found = await visit.ask(
        Document, "GET /v1/collections/{name}/documents/{id}", name=name, id=which
    )
    offsets = (visit.asked(edge) or "" for edge in ("start", "end"))
    start, end = sorted(int(n) if n.isdecimal() and len(n) < 10 else 0 for n in offsets)
    text, first = found.text, max(0, start - _AROUND)
    parts = text[first:start], text[start:end], text[end : end + _AROUND]
    is_cut = first > 0, end + _AROUND < len(text)
    return view("document", name=name, document=found, parts=parts, is_cut=is_cut, at=(start, end))


async def erasure(visit: Visit) -> View:
    return view("erase", user=visit.filled("user"), receipt=None)


async def erase(visit: Visit) -> View:
    """The name travels only in forms, so that it is left in no history and no log."""
    user = visit.filled("user")
    if "confirmation" not in visit.form:
        return await erasure(visit)
    if user is None or visit.form["confirmation"] != user:
        raise InvalidInput("That is not the same id, so nothing was erased.")
    receipt = await visit.ask(Receipt, "DELETE /v1/users/{user}", user=user)
    removed = receipt.removed
    counts = {name: n for name in removed.__struct_fields__ if (n := getattr(removed, name))}
    return view("erase", user=None, receipt=receipt, counts=counts)


PAGES = [
    Page("GET", "/memory", memories),
    Page("POST", "/memory/forget", forget, memories),
    Page("GET", "/memory/documents", documents),
    Page("GET", "/memory/document", document),
    Page("GET", "/memory/erase", erasure),
    Page("POST", "/memory/erase", erase, erasure),
]
