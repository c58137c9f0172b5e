"""Chunks, terms, BM25, fusion and citations: all that needs no server."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.memory import Citation, Hit, check_citations
from tailrace.memory.citations import cite
from tailrace_memory.chunking import MAX_CHARACTERS, chunks_of, remarks_of
from tailrace_memory.fusion import fused
from tailrace_memory.keywords import KeywordIndex, packed_terms
from tailrace_memory.terms import words_of

PIECES = ["# Title\n", "## Sub\n", "===\n", "```\n", "\n\n", "\n", "\f", "    ", "- item\n", "é。"]
LONG = ["A sentence ends here. " * 40, "x" * 2500, "word " * 300, " " * 2100]
BODY = "This paragraph is long enough to stand as a section of its own, with nothing joined to it."


def cut(text, form):
    return [(section, text[start:end]) for start, end, section in chunks_of(text, form)]


@given(
    st.lists(st.sampled_from(PIECES + LONG) | st.text(max_size=5), max_size=25).map("".join),
    st.sampled_from(["text", "markdown", "code"]),
)
def test_chunks_are_bounded_and_hold_all_the_text_once(text, form):
    chunks = chunks_of(text, form)
    assert all(0 < end - start <= MAX_CHARACTERS for start, end, _ in chunks)
    edges = [edge for start, end, _ in chunks for edge in (start, end)]
    assert edges == sorted(edges)
    assert all(text[start:end].strip() for start, end, _ in chunks)
    assert "".join("".join(text[a:b] for a, b, _ in chunks).split()) == "".join(text.split())


@given(st.lists(st.sampled_from(PIECES + LONG) | st.text(max_size=5), max_size=25).map("".join))
def test_remarks_are_few_and_bounded(text):
    remarks = remarks_of(text)
    assert len(remarks) <= 17
    assert all(text[a:b].strip() and b - a <= MAX_CHARACTERS for a, b, _ in remarks)


def test_a_remark_is_a_sentence_or_a_line_with_any_scrap_beside_it():
    text = "user: Hi. Draft a post about rye\nThe van failed its test. Thanks!"
    assert [text[start:end] for start, end, _ in remarks_of(text)] == [
        "user: Hi. Draft a post about rye",
        "The van failed its test. Thanks!",
    ]


def test_markdown_is_cut_at_headings_but_not_at_comments_in_code():
    code = "```sh\n# no heading\n```"
    text = f"# Guide\n\n## Install\n{BODY}\n{code}\n\nRefunds\n---\n{BODY}\n# Other #\n{BODY}"
    assert cut(text, "markdown") == [
        ("Guide > Install", f"# Guide\n\n## Install\n{BODY}\n{code}"),
        ("Guide > Refunds", f"Refunds\n---\n{BODY}"),
        ("Other", f"# Other #\n{BODY}"),
    ]


def test_a_code_block_stays_whole_if_the_text_can_be_cut_elsewhere():
    code = "```\n" + "\n\n".join(["step()"] * 100) + "\n```"
    text = "\n\n".join(["word " * 150, code, "word " * 150])
    assert any(code in chunk for _, chunk in cut(text, "markdown"))


def test_prose_is_cut_evenly_between_sentences_and_pages_are_named():
    first, second = cut("One more sentence is here. " * 80, "text")
    assert first == second
    assert [section for section, _ in cut(f"{BODY}\f\f{BODY}", "text")] == ["page 1", "page 3"]


def test_code_is_cut_between_definitions():
    step = "    value = compute(value)\n\n"
    text = "\n".join(f"def function_{n}(value):\n{step * 15}    return value\n" for n in range(20))
    chunks = [chunk for _, chunk in cut(text, "code")]
    assert len(chunks) > 3
    assert all(chunk.startswith("def ") and chunk.endswith("return value") for chunk in chunks)


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("the refunded orders", "Refund an ORDER"),
        ("cafe strasse", "Cafe\u0301 Straße"),
        ("parse header", "def parseHeader():"),
        ("parseHeader", "parse_header"),
        ("http server", "HTTPServer"),
        ("東京", "明日東京に行く"),
        ("किताब", "यह किताब है।"),
        ("final", "\ufb01nal"),
    ],
)
def test_a_query_s_terms_are_found_however_the_text_writes_them(query, text):
    assert set() < set(words_of(query)) <= set(words_of(text))


def bm25(texts, query):
    counts = {chunk: Counter(text.split()) for chunk, text in texts.items()}
    scores = Counter()
    for word in set(query.split()):
        having = [chunk for chunk in counts if counts[chunk][word]]
        for chunk in having:
            length = counts[chunk].total() * len(counts) / sum(c.total() for c in counts.values())
            rarity = math.log(1 + (len(counts) - len(having) + 0.5) / (len(having) + 0.5))
            times = counts[chunk][word]
            scores[chunk] += rarity * times * 2.2 / (times + 1.2 * (0.25 + 0.75 * length))
    return dict(scores)


TEXTS = st.lists(st.sampled_from(["red", "green", "blue", "cat"]), max_size=6).map(" ".join)


@given(st.lists(st.lists(TEXTS, min_size=1, max_size=5) | st.sets(st.integers(0, 20))), TEXTS)
def test_the_index_scores_as_plain_bm25_does_after_any_changes(changes, query):
    index, texts, made = KeywordIndex(), {}, 0
    for change in changes:
        if isinstance(change, set):
            index = index.removing(change)
            texts = {chunk: text for chunk, text in texts.items() if chunk not in change}
        else:
            new = dict(enumerate(change, made))
            index = index.adding({chunk: packed_terms(text) for chunk, text in new.items()})
            texts, made = texts | new, made + len(new)
    expected = bm25(texts, query)

    assert index.search(query, 1000) == pytest.approx(expected)
    assert list(index.search(query, 2).values()) == pytest.approx(
        sorted(expected.values(), reverse=True)[:2]
    )
    assert set(index.search(query, 1000, among=[0, 3])) == expected.keys() & {0, 3}


def test_fusion_favours_agreement_and_does_not_punish_a_missing_vector():
    keyword, vector = {1: 10.0, 2: 8.0, 4: 7.0}, {3: 0.9, 2: 0.8, 1: 0.1}
    scores = fused(keyword, vector, embedded={1, 2, 3})
    assert list(scores)[:2] == [2, 4]
    assert scores[4] == pytest.approx(0.7)
    assert fused({}, {1: 0.3}, {1}) == fused({1: 4.0}, {}, {1}) == {1: 1.0}


def hit(document, start, text):
    end = start + len(text)
    return Hit(document, text, 1.0, start, end, cite(document, start, end), None, "", {})


def test_a_citation_is_supported_only_by_what_was_retrieved():
    hits = [hit("a.md", 10, "0123456789")]
    answer = "So [a.md#10-20], [a.md#12-14; b.md#10-20] and [a.md#15-21]. See [1], [a.md#10-20]."
    assert check_citations(answer, hits) == [
        Citation("a.md", 10, 20, "0123456789"),
        Citation("a.md", 12, 14, "23"),
        Citation("b.md", 10, 20, None),
        Citation("a.md", 15, 21, None),
    ]
    assert not check_citations("[a.md#14-12]", hits)[0].is_supported


@given(st.text(min_size=1), st.integers(0, 10**6), st.text(), st.text(alphabet="[]# a\n"))
def test_any_hit_s_own_citation_is_supported(document, start, text, noise):
    own = hit(document, start, text)
    assert check_citations(f"{noise}{own.citation}{noise}", [own]) == [
        Citation(document, own.start, own.end, text)
    ]
