"""An example is drawn as a picture if it is one, whatever its layout and its range."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.engine.examples import is_picture, picture_of
from tb_debugger_plugin.tensors.packing import unpack


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((), "float32"),
        ((30,), "float32"),
        ((64,), "int64"),
        ((1024,), "float32"),
        ((16, 16), "int64"),
        ((500, 40), "float32"),
        ((3, 50), "float32"),
        ((16, 8, 8), "float32"),
        ((3, 8, 8, 8), "float32"),
        ((0, 8, 8), "float32"),
        ((8, 8), "string"),
    ],
)
def test_features_tokens_sequences_and_volumes_are_no_pictures(shape, dtype):
    assert not is_picture(shape, dtype)


@given(
    st.sampled_from([1, 3]),
    st.integers(4, 40),
    st.integers(4, 40),
    st.booleans(),
    st.sampled_from(["uint8", "float16"]),
)
def test_a_picture_has_the_images_own_pixels_with_channels_first_or_last(channels, height, width, is_last, dtype):
    planes = np.random.default_rng(0).integers(0, 256, (channels, height, width)).astype(dtype)
    example = np.moveaxis(planes, 0, -1) if is_last else planes
    assert is_picture(example.shape, dtype)
    picture = picture_of(example)
    np.testing.assert_array_equal(unpack(picture.planes), planes)
    assert (picture.height, picture.width, picture.black, picture.white) == (height, width, planes.min(), planes.max())


def test_a_large_picture_keeps_its_one_nan_and_a_wild_pixel_does_not_blacken_it():
    image = np.random.default_rng(0).random((3, 600, 400), "float32")
    image[1, 333, 111], image[0, 0, 0] = np.nan, 1e30
    picture = picture_of(image)
    cells = unpack(picture.planes)
    assert cells.size < image.size / 10 and np.isnan(cells).sum() == 1
    assert (picture.height, picture.width) == (600, 400) and 0.99 < picture.white <= 1
