"""What a recording keeps of a tensor is enough to measure its distance from another."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tb_debugger_plugin.comparison.matching import Matcher, longest_common_subsequence
from tb_debugger_plugin.comparison.tensors import Tensor, distance_between
from tb_debugger_plugin.saved.digests import SAMPLE_ELEMENTS, digest_of, fingerprint_of
from tb_debugger_plugin.saved.run_format import Entry

seeds = st.integers(0, 2**32)
small_shapes = st.lists(st.integers(0, 6), max_size=4).map(tuple)
large_shapes = st.sampled_from([(40_000,), (40_000, 1), (3, 50_000), (256, 256), (9, 77, 300), (700, 500)])


def tensor(array, role="output", name="layer", **fields):
    digested = digest_of(array := np.asarray(array))
    return Tensor(Entry(role, name, fingerprint_of(array), **fields), digested.digest, lambda: digested)


@given(small_shapes, seeds, st.sampled_from(["float64", "float32", "float16", ml_dtypes.bfloat16, "int64", "bool"]))
def test_the_error_of_small_tensors_is_exact(shape, seed, dtype):
    a, b = np.random.default_rng(seed).normal(0, 3, (2, *shape)).round(1).astype(dtype)
    first, second = np.asarray(a).astype("float64"), np.asarray(b).astype("float64")
    error = np.linalg.norm(first - second) / (max(np.linalg.norm(first), np.linalg.norm(second)) or 1)
    assert distance_between(tensor(a), tensor(b)).error == pytest.approx(error)
    assert distance_between(tensor(a), tensor(np.array(a, order="F"))).is_identical


@settings(max_examples=30)
@given(large_shapes, seeds, st.booleans())
def test_the_error_of_large_tensors_is_estimated_closely_from_a_bounded_digest(shape, seed, is_of_rank_one):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=shape)
    noise = rng.normal(size=(*shape[:-1], 1)) * rng.normal(size=shape[-1]) if is_of_rank_one else rng.normal(size=shape)
    error = np.linalg.norm(noise * 1e-4) / np.linalg.norm(a)
    assert distance_between(tensor(a), tensor(a + noise * 1e-4)).error == pytest.approx(error, rel=0.3)
    digest, sample, sums = digest_of(a)
    assert sample.size <= SAMPLE_ELEMENTS and sums.size < 2.1 * math.sqrt(a.size)
    assert (digest.norm, digest.largest) == (pytest.approx(np.linalg.norm(a)), np.abs(a).max())


@settings(max_examples=30)
@given(large_shapes, seeds)
def test_one_changed_element_is_placed_amid_rounding(shape, seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=shape)
    b, place = a.astype("float32"), rng.integers(a.size)
    b.flat[place] += 1e-3
    size, found = (tensor(a).numbers() - tensor(b).numbers()).outlier()
    assert (size, found) == (pytest.approx(1e-3, rel=0.05), place)


@settings(max_examples=30)
@given(large_shapes, seeds, st.sampled_from([np.nan, np.inf, -np.inf]))
def test_tensors_agree_only_if_their_nans_and_infs_do(shape, seed, value):
    a, place = np.ones(shape), np.random.default_rng(seed).integers(math.prod(shape))
    a.flat[place] = value
    other = np.where(np.isfinite(a), a, np.inf if np.isnan(value) else -value)
    assert distance_between(tensor(a), tensor(a.astype("float16"))).error == 0
    assert {distance_between(tensor(a), tensor(each)).error for each in (np.roll(a, 1), other)} == {math.inf}


def test_strings_complex_numbers_and_huge_numbers_are_compared():
    words = [np.array(each, object) for each in ([b"a", b"bc"], [b"ab", b"c"])]
    assert distance_between(tensor(words[0]), tensor(words[0].copy())).is_identical
    assert distance_between(*map(tensor, words)).error == math.inf
    assert distance_between(tensor([3 + 4j]), tensor([3 - 4j])).error == pytest.approx(8 / 5)
    assert distance_between(tensor(np.full(50_000, 1e308)), tensor(np.full(50_000, -1e308))).error == pytest.approx(
        2, 0.3
    )


@given(st.text("abc", max_size=7), st.text("abc", max_size=7))
def test_as_many_items_are_paired_as_their_order_allows(a, b):
    pairs = sorted(longest_common_subsequence(a, b).items())
    assert all(a[one] == b[other] for one, other in pairs)
    assert all(earlier[1] < later[1] for earlier, later in itertools.pairwise(pairs))
    assert set(itertools.combinations(a, len(pairs) + 1)).isdisjoint(itertools.combinations(b, len(pairs) + 1))


@given(st.lists(st.sampled_from(["Linear", "ReLU", "Added"]), max_size=12), seeds)
@example(["ReLU", "Added", "ReLU", "ReLU"], 0)
def test_layers_are_matched_wherever_others_are_added_to_a_sequential(kinds, seed):
    def model(with_added, noise):
        rng, weights, outputs, originals = np.random.default_rng(seed), [], [], {}
        for original, kind in enumerate(kinds):
            name, (weight, output) = str(len(outputs)), rng.normal(size=(2, 4, 4))
            if with_added or kind != "Added":
                weights += [tensor(weight, "weight", f"{name}.weight", layer=name)] * (kind == "Linear")
                outputs.append(tensor(output + noise, name=name, op=kind))
                originals[name] = original
        return weights, outputs, originals

    a, b = model(False, 0), model(True, 1e-9)
    pairs = Matcher(a[0], b[0]).forward(a[1], b[1])
    assert [b[2][other.name] for _, other in pairs] == list(a[2].values())
