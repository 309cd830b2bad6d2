import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tb_debugger_plugin.tensors import limits, slicing

CUBE = np.arange(60).reshape(3, 4, 5)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("", CUBE),
        (" [ ] ", CUBE),
        ("1", CUBE[1]),
        ("1, ::2", CUBE[1, ::2]),
        ("[..., 0]", CUBE[..., 0]),
        ("[…,\u00a0−1]", CUBE[..., -1]),
        ("[None, 0, np.newaxis]", CUBE[None, 0, None]),
        ("[1][2:] [::-1]", CUBE[1][2:][::-1]),
        ("[0, 1,]", CUBE[0, 1]),
        ("[ - 1 : : - 2 ]\n", CUBE[-1::-2]),
        ("[01, +2]", CUBE[1, 2]),
        ("[None:2]", CUBE[:2]),
        ("[(0, 1)]", CUBE[0, 1]),
        ("[[0, 2], :, 1]", CUBE[[0, 2], :, 1]),
        ("[0, 2], 1", CUBE[[0, 2], 1]),
        ("[0, 0, 0][None]", CUBE[0, 0, 0][None]),
    ],
)
def test_a_slice_as_people_type_it_gives_numpys_answer(text, wanted):
    np.testing.assert_array_equal(slicing.apply(CUBE, text), wanted, strict=True)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[3]", "out of bounds"),
        ("[0, 0, 0, 0]", "too many indices"),
        ("[::0]", "step cannot be zero"),
        ("[1.5]", "whole number"),
        ("[True]", "whole number"),
        ("[0", "not a valid slice"),
        ("[0] + [1]", "not a valid slice"),
        ("[__import__('os')]", "whole number"),
        ("[..., ...]", "single ellipsis"),
        ("9" * 30, "too large"),
        ("0," * limits.SLICE_LENGTH, "at most"),
    ],
)
def test_anything_else_is_refused_with_its_reason(text, reason):
    with pytest.raises((ValueError, IndexError), match=reason):
        slicing.apply(CUBE, text)


@given(arrays.basic_indices(CUBE.shape, allow_newaxis=True), st.booleans(), st.sampled_from([",", " , "]))
def test_any_basic_index_matches_numpy(index, brackets, comma):
    def spell(part):
        if isinstance(part, slice):
            return ":".join("" if end is None else str(end) for end in (part.start, part.stop, part.step))
        return "..." if part is ... else str(part)

    text = comma.join(map(spell, index if isinstance(index, tuple) else [index]))
    np.testing.assert_array_equal(slicing.apply(CUBE, f"[{text}]" if brackets else text), CUBE[index], strict=True)


@given(st.text("[]():,.-0123 None…x\\'\x00", max_size=20))
def test_any_text_gives_an_array_or_a_reason(text):
    with contextlib.suppress(ValueError, IndexError):
        assert np.isin(slicing.apply(CUBE, text), CUBE).all()


def test_assigning_changes_only_the_slice_of_a_copy():
    result = slicing.assigned(CUBE, "[1][::2, 0]", np.array([-1, -2]))
    assert result[1, ::2, 0].tolist() == [-1, -2]
    assert (result != CUBE).sum() == 2 and CUBE.min() == 0


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int8", 300), ("int32", 0.5), ("int32", np.nan), ("bool", 2), ("float16", 1e6), ("float32", 1j)],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(dtype, value):
    with pytest.raises(ValueError, match="does not fit"):
        slicing.assigned(np.zeros(2, dtype), "0", np.array(value))
