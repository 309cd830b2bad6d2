"""Rows are matched by their values alone. A match may be missed, and must never be wrong."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.adapters.pytorch.examples.matching import collated_from, match

KINDS = {
    "fractions": lambda random, shape: random.random(shape, np.float32),
    "tokens": lambda random, shape: random.integers(0, 100, shape),
    "flags": lambda random, shape: random.integers(0, 2, shape),
}
CHANGES = [
    lambda rows: rows,
    lambda rows: rows.astype(np.float16),
    lambda rows: rows / 255 - np.arange(rows.shape[1]),
    lambda rows: rows / (1 + rows.sum(1, keepdims=True)),
]
generators = st.integers(0, 2**32).map(np.random.default_rng)
shapes = st.tuples(st.integers(1, 32), st.integers(1, 48))


@given(generators, shapes, st.sampled_from(list(KINDS)), st.sampled_from(CHANGES), st.booleans(), st.integers(0, 3))
def test_a_row_is_matched_with_its_own_source_or_with_none(random, shape, kind, change, shuffles, dropped):
    loaded = KINDS[kind](random, shape)
    order = (random.permutation(len(loaded)) if shuffles else np.arange(len(loaded)))[: max(1, len(loaded) - dropped)]
    found = match(change(loaded[order]), loaded)
    for source, place in zip(order, found.places, strict=True) if found else ():
        assert place is None or np.array_equal(loaded[place], loaded[source])
    if kind == "fractions" and change is CHANGES[0] and shape[1] > 2:
        assert list(found.places) == order.tolist()


@given(generators, shapes, st.sampled_from(list(KINDS)))
def test_another_batch_of_the_same_kind_matches_nothing(random, shape, kind):
    assert match(KINDS[kind](random, shape), KINDS[kind](random, shape)) is None


@given(generators, st.integers(2, 24), st.booleans())
def test_examples_are_found_in_a_batch_that_is_sorted_and_padded(random, size, pads_left):
    examples = [random.integers(1, 1000, random.integers(3, 9)) for _ in range(size)]
    order = sorted(range(size), key=lambda place: -len(examples[place]))
    widths = [(8 - len(examples[place]), 0)[:: 1 if pads_left else -1] for place in order]
    batch = np.stack([np.pad(examples[place], width) for place, width in zip(order, widths, strict=True)])
    assert list(collated_from([batch], [[each[None]] for each in examples])) == order
