"""What a viewer or a recording is given of the frames is labelled as what it is."""

import numpy as np
import pytest

from tb_debugger_plugin.engine.colours import Colours
from tb_debugger_plugin.engine.live_frames import Frames, LiveSettings
from tb_debugger_plugin.engine.video_page import CAPTION, Card, in_a_grid, page_size, paint
from tb_debugger_plugin.schema.live import Frame, Section, draw_section
from tb_debugger_plugin.schema.moment import Moment
from tb_debugger_plugin.tensors.packing import unpack


def section(array, step=0, name="x", layout="unknown"):
    return draw_section(Section(name, np.shape(array), moment=Moment(step)), lambda: np.asarray(array), layout)


def seen(*arrays, **settings):
    """The last of one tensor's frames. None stands for a step that did not compute it."""
    frames = Frames()
    for step, array in enumerate(arrays):
        frames.add(Frame(step, (), missed=("x",)) if array is None else Frame(step, (section(array, step),)))
    return frames.seen_with(frames.newest, LiveSettings(("x",), **settings))().sections[0]


def test_change_and_variance_are_captioned_with_their_own_range():
    change = seen([100.0, 200], [101.0, 197], mode="change")
    assert (change.summary.min, change.summary.max, change.measure) == (-3, 1, "change since step 0")
    variance = seen([100.0, 200], [102.0, 206], mode="variance")
    assert (variance.summary.min, variance.summary.max, variance.measure) == (1, 9, "variance over 2 frames")


def test_a_change_passes_over_other_shapes_and_held_pictures_and_is_never_a_made_up_zero():
    change = seen([1.0, 1], [5.0, 5, 5], [2.0, 4], None, None, mode="change")
    assert unpack(change.picture).ravel().tolist() == [1, 3]
    assert (change.older, change.measure) == ("step 2", "change since step 0")
    alone = seen([1.0, 1], [5.0, 5, 5], mode="change")
    assert alone.picture is None and "needs a second frame" in alone.note


@pytest.mark.parametrize("shape", [(6, 301, 301), (130, 9, 9), (1, 1, 5001)])
@pytest.mark.parametrize(("usual", "peak"), [(0, 1), (0, -1), (-9, 0), (0, np.nan), (0, -np.inf)])
def test_no_peak_vanishes_from_a_pooled_picture(shape, usual, peak):
    array, place = np.full(shape, usual, "float32"), tuple(size - 1 - (size > 1) for size in shape)
    array[place] = peak
    shown = section(array.squeeze(), layout="channels_first")
    picture = unpack(shown.picture)
    assert max(shown.strides) > 1 and shown.extent == shape and (picture != usual).sum() == 1
    np.testing.assert_equal(picture[tuple(np.floor_divide(place, shown.strides))], peak)


def test_a_pooled_change_is_not_that_of_a_peak_which_swaps_ends():
    before = np.tile(np.float32([-1, 0, 0, 1.25]), 1024)
    after = np.tile(np.float32([-1.5, 0, 0, 1.25]), 1024)
    after[5] = 9
    change = seen(before, after, mode="change")
    assert unpack(change.picture).ravel().tolist() == [-0.5, 7.75, *[-0.5] * 1022]
    assert (change.measure, change.other_ends) == ("change of blocks' ends since step 0", None)


def test_a_video_keeps_a_peak_whose_cell_is_smaller_than_a_pixel():
    def page(place):
        array = np.zeros((150, 150))
        array[place], array[0, 0] = 1, 1
        cards = [Card("x", "x", 0, 0, 60, 100)]
        return paint(Frame(0, (section(array),)), Colours(), cards, page_size(cards)).crop((0, 56, 60, 100)).tobytes()

    blank = page((0, 0))
    assert all(page((row, 70)) != blank for row in range(70, 76))


def test_a_scalar_has_a_bounded_history_of_the_steps_that_computed_it():
    scalar = seen(3.0, None, np.inf, 1.0, None)
    assert (scalar.history, scalar.steps) == ((3, np.inf, 1), (0, 2, 3))
    assert seen(*map(float, range(600))).steps == tuple(range(100, 600))


@pytest.mark.parametrize(
    ("pixels", "levels"),
    [
        (np.float32([0, 0.6, 1.5]), [0, 102, 255]),
        (np.float32([-2, np.nan, 2]), [0, np.nan, 255]),
        (np.float64([0, 0.002, 0.01]), [0, 51, 255]),
        (np.int64([0, 1000, 5000]), [0, 51, 255]),
        (np.float32([0.2, 0.2, 0.2]), [51, 51, 51]),
        (np.uint8([10, 120, 240]), [10, 120, 240]),
        (np.uint8([0, 1, 1]), [0, 255, 255]),
    ],
)
def test_a_frame_is_scaled_to_its_range_unless_it_is_bytes(pixels, levels):
    np.testing.assert_allclose(unpack(section(pixels[None], layout="frame").picture).ravel(), levels, rtol=1e-5)


def test_a_frames_alpha_is_no_part_of_its_range():
    drawn = section(np.float32([[[2, 4, 6, 1]]]), layout="frame")
    assert (unpack(drawn.picture).ravel().tolist(), drawn.levels) == ([0, 127.5, 255, 255], (2, 6))


def test_a_page_has_each_card_where_the_screen_has_it_and_loses_no_nan():
    flawed = np.zeros((180, 180))
    flawed[91, 91] = np.nan
    red, blue = (np.uint8([[colour]]) for colour in ([255, 0, 0], [0, 0, 255]))
    sections = section(red, 0, "a", "frame"), section(blue, 0, "b", "frame"), section(flawed, 0, "c")
    cards = [Card("a", "a", 0, 0, 600, 120), Card("b", "b", 300, 120, 300, 120), Card("c", "c", 0, 120, 300, 120)]
    page = np.asarray(paint(Frame(0, sections), Colours(), cards, page_size(cards)))[CAPTION:]
    assert page.shape == (240, 600, 3)
    assert [page[60, 300].tolist(), page[180, 450].tolist()] == [[255, 0, 0], [0, 0, 255]]
    assert (page[120:, :300] == [255, 0, 0]).all(axis=-1).any()


def test_many_sections_make_a_grid_that_can_be_squeezed_into_any_page():
    names = [f"layer{number}" for number in range(54)]
    cards = in_a_grid(names)
    assert page_size(cards) == (2240, 1050)
    kinds = [np.ones(5), np.ones((3, 4)), np.ones((5, 3, 4)), np.ones(0), np.full(3, np.nan), np.float32(2), np.nan]
    frames = Frames()
    frames.add(Frame(0, tuple(section(kinds[at % len(kinds)], name=name) for at, name in enumerate(names))))
    frame = frames.seen_with(1, LiveSettings(tuple(names)))()
    for page in [(480, 120), (480, 400)]:
        assert paint(frame, Colours(), cards, page).size == (page[0], page[1] + CAPTION)
