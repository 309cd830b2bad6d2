import contextlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.schema.control import Condition
from tb_debugger_plugin.tensors import pictures
from tb_debugger_plugin.tensors.packing import Packed, pack, unpack
from tb_debugger_plugin.tensors.queries import Locate, Span, Statistics, Window, answer
from tb_debugger_plugin.tensors.summary import summarize

SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_dims=4)
DTYPES = st.sampled_from(
    ["bool", "uint8", "int64", "float16", "float32", "complex64", ml_dtypes.bfloat16, ml_dtypes.int4]
)
FLOATS = arrays.arrays("float32", SHAPES)


@given(arrays.arrays("int8", SHAPES, elements=st.integers(0, 7)), DTYPES)
def test_the_codec_gives_back_what_it_was_given(array, dtype):
    array = array.astype(dtype).T
    np.testing.assert_array_equal(unpack(pack(array)), array, strict=True)


@given(
    st.sampled_from(["float32", "string", "object", "V4"]),
    st.lists(st.integers(-1, 1 << 70), max_size=3),
    st.binary(max_size=8),
)
def test_the_codec_refuses_bytes_that_do_not_fit(dtype, shape, data):
    with contextlib.suppress(ValueError):
        assert unpack(Packed(dtype, tuple(shape), data)).shape == tuple(shape)


@given(FLOATS)
def test_a_summary_matches_numpy(array):
    summary, finite = summarize(array), array[np.isfinite(array)].astype(float)
    counts = [np.isnan(array), np.isneginf(array), finite < 0, finite == 0, finite > 0, np.isposinf(array)]
    s = summary
    assert [s.nan, s.neg_inf, s.negative, s.zero, s.positive, s.pos_inf] == [each.sum() for each in counts]
    found = [s.min, s.max, s.mean, s.variance]
    if finite.size:
        wanted = [finite.min(), finite.max(), finite.mean(), finite.var()]
        assert found == pytest.approx(wanted, rel=1e-9, abs=1e-9 * np.abs(finite).max(initial=1))
    else:
        assert found == [None] * 4


def test_a_summary_of_many_blocks_is_as_exact_as_of_one():
    array = np.linspace(1e9, 1e9 + 1, 1_000_000).reshape(1000, 1000).T
    reply = answer(array, "", Statistics(bins=4))
    assert reply.summary.variance == pytest.approx(array.var())
    assert reply.counts == pytest.approx([250_000] * 4, abs=2)
    assert answer(array, "", Locate("max")).index == (999, 999)


def test_describe_gives_one_line():
    line = tbdbg.describe(np.array([[1, 3], [np.nan, np.inf]], ml_dtypes.bfloat16))
    assert line == "bfloat16 [2, 2] range [1, 3] mean 2 std 1, 1 NaN, 1 Inf"
    assert (tbdbg.describe([]), tbdbg.describe(["a"])) == ("float64 [0] empty", "string [1]")
    with pytest.raises(ValueError, match="rows differ in length"):
        tbdbg.describe([[1], [1, 2]])


@pytest.mark.parametrize(
    ("condition", "why"),
    [
        (Condition("nan"), None),
        (Condition("inf"), "1 Inf among 3 elements"),
        (Condition("min", False, -1e30), "min -inf is below -1e+30"),
        (Condition("max", True, 3), None),
        (Condition("range", True, 100), "range inf is above 100"),
        (Condition("mean", True, 1.5), "mean 2 is above 1.5"),
        (Condition("std", False, 2), "std 1 is below 2"),
    ],
)
def test_a_condition_says_why_it_holds(condition, why):
    assert condition.explain(summarize(np.array([1, 3, -np.inf]))) == why


def test_a_window_takes_any_axes_in_any_order():
    array = np.arange(120).reshape(2, 3, 4, 5)
    window = Window((1, 0, 0, 0), tiles=Span(3, 1, 3, 9), rows=Span(2, 0, 4, 9), columns=Span(1, 1, 9, 9))
    np.testing.assert_array_equal(unpack(answer(array, "", window).array), array[1, 1:, :, 1:3].transpose(2, 1, 0))


@given(st.integers(0, 299), st.integers(0, 499), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_shrinking_never_hides_a_nan_or_an_inf(row, column, bad):
    array = np.ones((300, 500), "float32")
    array[row, column] = bad
    reply = answer(array, "", Window((0, 0), rows=Span(0, 0, 300, 7), columns=Span(1, 0, 500, 9)))
    pooled = pictures.shrink("grid", array[None], False)
    for picture, strides in [(unpack(reply.array), reply.strides), (pooled.peaks, pooled.strides)]:
        assert max(strides) > 1 and (picture != 1).sum() == 1
        np.testing.assert_equal(picture[0, row // strides[1], column // strides[2]], bad)


@pytest.mark.parametrize(
    ("shape", "layout", "style", "arranged"),
    [
        ((), "unknown", "bars", (1, 1, 1)),
        ((7,), "unknown", "bars", (1, 1, 7)),
        ((7, 3), "unknown", "grid", (1, 7, 3)),
        ((8, 8, 8), "channels_last", "tiles", (8, 8, 8)),
        ((4, 6, 6), "channels_last", "tiles", (6, 4, 6)),
        ((6, 6, 4), "channels_first", "tiles", (6, 6, 4)),
        ((3, 3, 2, 5), "unknown", "tiles", (10, 3, 3)),
        ((5, 2, 3, 3), "kernel_out_first", "tiles", (10, 3, 3)),
        ((2, 3, 4, 5, 6), "unknown", "tiles", (24, 5, 6)),
        ((5, 6, 4), "frame", "rgb", (4, 5, 6)),
    ],
)
def test_the_layers_own_layout_wins_over_a_guess(shape, layout, style, arranged):
    given_style, tiles = pictures.arrange(np.zeros(shape), layout)
    assert (given_style, tiles.shape) == (style, arranged)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float32"])
def test_each_whole_number_has_a_bar_of_its_own(dtype):
    labels = answer(np.arange(10).repeat(2).astype(dtype), "", Statistics(9))
    assert (labels.counts, labels.edges) == ((2,) * 10, (-0.5, 9.5))
    assert set(answer(np.arange(250).astype(dtype), "", Statistics(50)).counts) == {5}


def test_a_change_is_zero_exactly_where_nothing_has_changed():
    def changed(now, before):
        window = Window((0,), columns=Span(0, 0, len(now), len(now)))
        count = answer(now, "", Statistics(), before).counts[0]
        return (unpack(answer(now, "", window, before).array).ravel() != 0).tolist(), count

    now, before = np.array([np.nan, 1, np.nan, np.inf, 2]), np.array([np.nan, 1, 2, np.inf, np.nan])
    assert changed(now, before) == ([False, False, True, False, True], 2)
    assert changed(np.array([2**60, 1]), np.array([2**60 + 1, 1])) == ([True, False], 1)
