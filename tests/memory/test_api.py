"""Collections through the gateway, with a provider's embeddings."""

import pytest

from tailrace.errors import NotFound
from tailrace.memory import Document, Range, check_citations
from tailrace_schemas.retrieval import MAX_DOCUMENT_BYTES, MAX_REQUEST_BYTES, Stored

DOCUMENTS, SEARCH = "/v1/collections/notes/documents", "/v1/collections/notes/search"
CARD = "4242 4242 4242 4242"


async def found(collection, query, **options):
    return [hit.document_id for hit in await collection.search(query, **options)]


async def test_documents_are_searchable_by_word_and_by_meaning_once_stored(stack, notes):
    documents = [
        {"id": "car", "title": "Garage", "text": "The car needs oil."},
        {"id": "doctor", "text": "See a doctor about it."},
        {"id": "heading", "title": "Only a title", "text": ""},
        {"id": "blank", "title": None, "text": " "},
    ]
    stored = await stack.ok("POST", DOCUMENTS, {"documents": documents})
    assert (stored["added"], stored["mark"]) == (4, 0)

    assert (await stack.ok("POST", SEARCH, {"query": "automobile", "k": 1}))["hits"] == [
        {
            "document_id": "car",
            "text": "The car needs oil.",
            "score": 1.0,
            "start": 0,
            "end": 18,
            "citation": "[car#0-18]",
            "title": "Garage",
            "section": "",
            "metadata": {},
        }
    ]
    assert await found(notes, "automobile", mode="keyword") == []
    assert await found(notes, "titles", mode="keyword") == ["heading"]
    assert await found(notes, "physician", mode="vector", k=1) == ["doctor"]


async def test_offsets_count_in_the_stored_text_which_has_no_secret(notes, provider, db):
    text = f"# Paying 💳\nCard {CARD} is\0 on file. {'More. ' * 20}\n# Refunds\nThey take a week."
    document = Document("a/b?.md", text, f"Of {CARD}", "markdown", {"note": CARD})
    assert (await notes.add([document])).redacted == 1
    [hit] = await notes.search(f"refunds {CARD}", 1)

    assert hit.section == "Refunds"
    assert (await notes.get("a/b?.md")).text[hit.start : hit.end] == hit.text
    assert check_citations(f"A week {hit.citation}.", [hit])[0].passage == hit.text
    kept = await db.fetch("SELECT d::text, c.body FROM documents d, chunks c")
    assert CARD not in str([*map(tuple, kept), provider.texts])


async def test_only_what_changed_is_embedded_again(notes, provider):
    def guide(ending):
        sections = [f"# {name}\n{f'All about {name}. ' * 9}" for name in ("Intro", ending)]
        return Document("guide", "\n".join(sections), format="markdown")

    await notes.add([guide("walrus"), Document("same", "Constant.")])
    provider.texts.clear()
    stored = await notes.add([guide("penguin"), Document("same", "Constant.")])
    await notes.add([Document("copy", "Constant.")])

    assert (stored.added, stored.replaced, stored.unchanged) == (0, 1, 1)
    assert [text.split("\n")[0] for text in provider.texts] == ["penguin"]
    assert not any("walrus" in hit.text for hit in await notes.search("walrus"))
    await notes.search("walrus")
    assert provider.texts.count("walrus") == 1
    assert await notes.add([guide("penguin")]) == Stored(unchanged=1)


async def test_tenants_share_no_documents_and_no_cache(clients, notes, provider):
    theirs = clients["globex"].collection("notes")
    await notes.add([Document("a", "Merger plans."), Document("b", "Common text.")])
    assert await clients["globex"].collections() == []
    for attempt in (theirs.search("merger"), theirs.get("a"), theirs.remove("a"), theirs.drop()):
        with pytest.raises(NotFound):
            await attempt

    await theirs.add([Document("c", "Common text.")])
    assert provider.texts.count("Common text.") == 2
    assert await found(theirs, "merger plans") == ["c"]
    await theirs.drop()
    assert await found(notes, "merger plans") == ["a", "b"]


async def test_metadata_filters_both_kinds_of_search(notes):
    metadata = {
        "a": {"team": "billing", "year": 2023, "tags": ["x", "y"], "day": "2023-05-01"},
        "b": {"team": "o'ps", "year": 2025, "tags": ["y"], "day": "2025-01-01", "live": True},
        "c": {"year": "unknown"},
    }
    await notes.add(Document(key, f"Report {key}", metadata=m) for key, m in metadata.items())
    cases = [
        ({"team": "o'ps"}, "b"),
        ({"team": ["billing", "o'ps"]}, "ab"),
        ({"tags": "y", "live": True}, "b"),
        ({"year": Range(lt=2025)}, "a"),
        ({"day": Range(gte="2024")}, "b"),
        ({"team": []}, ""),
        ({"') OR true --": 1}, ""),
    ]
    for where, expected in cases:
        for mode in ("keyword", "vector"):
            assert sorted(await found(notes, "report", where=where, mode=mode)) == list(expected)


async def test_listing_removing_and_dropping(stack, clients, notes, db):
    await notes.add(Document(name, "Some text.") for name in ("b", "a/../b", "c", "d"))
    page = await stack.ok("GET", DOCUMENTS, limit=3)
    rest = await stack.ok("GET", DOCUMENTS, after=page["next"])
    assert [each["id"] for each in page["documents"] + rest["documents"]] == ["a/../b", *"bcd"]
    assert (await notes.get("a/../b")).id == "a/../b"

    assert await stack.ok("DELETE", f"{DOCUMENTS}/d") == {"documents": 1}
    assert await notes.remove("a/../b", "c", "never") == 2
    assert await found(notes, "text") == ["b"]
    [summary] = await clients["acme"].collections()
    assert (summary.name, summary.documents, summary.chunks) == ("notes", 1, 1)
    assert await notes.drop() == 1
    assert await db.fetchval("SELECT count(*) FROM chunks") == 0
    await notes.add([])
    assert await found(notes, "text") == []


async def test_a_request_may_be_larger_than_a_message_on_the_bus(stack, notes):
    documents = [{"id": f"n{n}", "text": f"Entry code{n}."} for n in range(600)]
    documents.append({"id": "big", "text": "Filler sentence here. " * 55_000 + "Needle."})
    assert (await stack.ok("POST", DOCUMENTS, {"documents": documents}))["added"] == 601
    assert await found(notes, "code599", k=1) == ["n599"]
    assert await found(notes, "needle", k=1, mode="keyword") == ["big"]
    assert (await notes.get("big")).text == documents[-1]["text"]


async def test_a_bad_request_names_its_cause_and_stores_nothing(stack, clients):
    def storing(**bad):
        return DOCUMENTS, {"documents": [{"id": "a", "text": "ok"}, {"id": "b", "text": ""} | bad]}

    cases = [
        (*storing(id="a"), 422, "'a' comes twice"),
        (*storing(id=".."), 422, "part of a URL"),
        (*storing(id="\0"), 400, "documents[1].id"),
        (*storing(text="é" * (MAX_DOCUMENT_BYTES // 2 + 1)), 422, "4 MiB"),
        (*storing(metadata={"a": "x" * 9000}), 422, "8 KiB"),
        (*storing(metadata={"a": ["\0"]}), 422, "NUL"),
        (*storing(id=CARD), 422, "holds a secret"),
        (DOCUMENTS, b" " * (MAX_REQUEST_BYTES + 1), 413, "limit"),
        (SEARCH, {"query": " "}, 422, "blank"),
        (SEARCH, {"query": "a", "k": 0}, 400, "$.k"),
        (SEARCH, {"query": "a", "where": {"a": {"near": 1}}}, 400, "near"),
        (SEARCH, {"query": "a"}, 404, "no collection named 'notes'"),
        ("/v1/collections/a.b/search", {"query": "a"}, 422, "cannot name a collection"),
    ]
    for path, body, status, cause in cases:
        answer = await stack.http("POST", path, body)
        assert (answer.status, cause in answer.json["detail"]) == (status, True), answer.json
        assert CARD not in answer.json["detail"]
    assert await clients["acme"].collections() == []
