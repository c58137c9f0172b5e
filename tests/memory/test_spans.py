from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_memory.spans import Statement, spans_of
from tests.memory.remembering import day

YEARS = range(2000, 2012)
STATED = st.tuples(
    st.sampled_from("abc"), st.booleans(), st.booleans(), st.integers(2000, 2006), st.integers(0, 4)
)


def outline(statements):
    return [(s.first, s.valid_from, s.valid_until) for s in spans_of(statements, [])]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(STATED, max_size=7), st.randoms())
def test_the_timeline_is_a_function_of_the_set_of_statements(stated, chance):
    said = [
        Statement(
            str(n),
            claim,
            "",
            trusted,
            many,
            day(year),
            day(year + n_years) if n_years else None,
            day(2020),
            n,
        )
        for n, (claim, trusted, many, year, n_years) in enumerate(stated)
    ]
    spans = outline(said)
    assert outline(chance.sample(said, len(said))) == spans

    for at in map(day, YEARS):
        live = [s for s in said if s.valid_from <= at < (s.valid_until or day(3000))]
        expected = set()
        for each in sorted(live, key=lambda s: (s.valid_from, s.place)):
            expected = {each.claim} | (expected if each.many else set())
        held = [first.claim for first, start, end in spans if start <= at < (end or day(3000))]
        assert sorted(held) == sorted(expected)
