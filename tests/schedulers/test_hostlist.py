import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibexporter.model.hostlist import HostList

ranges = st.tuples(st.integers(0, 30), st.integers(0, 5), st.integers(1, 3))
dimensions = st.lists(
    st.tuples(st.sampled_from(["n", "gpu-", "r1x"]), st.lists(ranges, min_size=1, max_size=3)),
    min_size=1,
    max_size=2,
)


def written(term):
    return "".join(
        f"{stem}[{','.join(f'{low:0{w}}-{low + n:0{w}}' for low, n, w in spans)}]" for stem, spans in term
    )


def expanded(term):
    parts = [
        [f"{stem}{number:0{w}}" for low, n, w in spans for number in range(low, low + n + 1)]
        for stem, spans in term
    ]
    return ["".join(choice) for choice in itertools.product(*parts)]


@given(st.lists(dimensions, min_size=1, max_size=3), dimensions)
def test_membership_equals_that_of_the_expanded_list(terms, other):
    hosts = HostList([",".join(map(written, terms))])
    names = {name for term in terms for name in expanded(term)}
    assert all((name in hosts) == (name in names) for name in [*names, *expanded(other)])
    assert hosts.size >= len(names)


@given(st.text() | st.text("n[]-,0129"), st.text() | st.text("n0129"))
def test_any_text_is_safe(text, name):
    hosts = HostList([text])
    assert name not in hosts or hosts.size > 0


@pytest.mark.parametrize(
    ("text", "name", "size"),
    [
        ("n[1-3000000000]", "n2999999999", 3_000_000_000),
        ("A1.lab,b[01-02].lab", "b02", 3),
        ("c[1-2]0[1-2]", "c201", 4),
    ],
)
def test_examples(text, name, size):
    assert (name in HostList([text]), HostList([text]).size) == (True, size)
