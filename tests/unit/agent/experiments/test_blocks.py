import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.agent.experiments import blocks
from tb_debugger_plugin.agent.values import Value


@st.composite
def layouts(draw):
    """Return a mask of kept indices, and a function that reorders and merges the axes of [index, 5, 7]."""
    length = draw(st.sampled_from([2, 3, 4, 8]))
    kept = np.arange(length) < draw(st.integers(1, length - 1))
    order, merged = draw(st.permutations(range(3))), draw(st.integers(0, 3))

    def lay_out(array):
        one, two, three = (moved := array.transpose(order)).shape
        return moved.reshape([(one, two, three), (-1, three), (one, -1), (-1,)][merged]).astype(np.float32)

    return ~kept if draw(st.booleans()) else kept, lay_out


@given(layouts(), st.integers(0, 1000))
def test_a_change_shows_in_the_kept_part_only_if_it_is_there_however_the_axes_are_merged(layout, seed):
    kept, lay_out = layout
    rng = np.random.default_rng(seed)
    real = rng.normal(size=(len(kept), 5, 7))
    apart = np.where(kept[:, None, None], real, rng.normal(size=real.shape))

    def change(now):
        return blocks.sketch(lay_out(real), {len(kept): kept}).change_to(blocks.sketch(lay_out(now), {len(kept): kept}))

    assert change(apart).kept == 0 and change(apart).whole > 0
    assert change(apart + rng.normal(size=real.shape) / 100).kept > 1e-6


def test_attention_scores_may_differ_outside_the_block_of_kept_queries_and_keys():
    kept, real = np.arange(6) < 3, np.ones((2, 6, 6), np.float32)
    now = np.where(np.outer(kept, kept), real, 2)
    assert blocks.sketch(real, {6: kept}).change_to(blocks.sketch(now, {6: kept})).exact == 0


def test_thinning_keeps_a_probed_axis_whole_makes_no_new_one_and_drops_masks_infinities():
    logits = np.full((8, 64, 2048), -np.inf, np.float32)
    assert blocks.thinned(Value(logits), {8, 64}).shape == (8, 64, 512)
    assert blocks.thinned(Value(logits), {8, 512}).shape == (8, 64, 683)
    assert blocks.thinned(Value(logits), {2048}).shape == logits.shape
    assert not blocks.thinned(Value(logits), ()).any()
