import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.tensors import evaluation, expressions, limits, slicing
from tb_debugger_plugin.tensors.libraries import OperandInfo

W = np.array([[1.0, -2.0], [3.0, 4.0]])
NOW = {"fc.weight": W, "fc": W * 2, "fc.grad": W * 1e-9, "dense/kernel": W + 1, "dense": W - 1, "0.weight": W * 3}
NOW |= {"0": W * 5, "norm": W * 7, "fc@2": W * 11, "split:1": W * 13, "a b": W * 17, "words": np.array([b"x"], object)}
NOW |= {"0.1": W * 19, "cube": (CUBE := np.arange(24.0).reshape(2, 3, 4)), "loss": np.array(1.0)}
NOW |= {"long": np.broadcast_to(1.0, 100_000), "void": np.empty((0, 1 << 40))}


def value(text, library="torch"):
    parsed = expressions.parse(text, lambda name: name if name in NOW else None)
    arrays = [NOW[name] + back / 4 if back else NOW[name] for name, back in parsed.operands]
    return evaluation.evaluate_with(parsed, arrays, [OperandInfo(library)] * len(arrays), 101)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("abs(fc.weight - prev(fc.weight)).max()", 0.25),
        ("step > 100 and fc.grad.std() < 1e-7", True),
        ("not step % 2 or 1 < 2 <= 1", False),
        ("dense/kernel/fc", (W + 1) / (W * 2)),
        ("dense/2-fc", (W - 1) / 2 - W * 2),
        ("0.weight[0, −1] + 0.5", -5.5),
        ("`0`.sum() + 0", 30),
        ("norm(norm) - np.sqrt((norm ** 2).sum())", 0),
        ("fc@2[:, 0] + split:1.T[0] + 'a b'[1:2, 0]", W[:, 0] * 24 + 51),
        ("fc.mean(axis=-1) + mean(fc, 0)", 2 * W.mean(1) + 2 * W.mean(0)),
        ("prev(fc.weight.sum())", 7),
        ("((fc > 0) & ~isnan(fc)).sum() * fc.size", 12),
        ("maximum([[1, 2], [inf, -1e3]], 0)", [[1, 2], [np.inf, 0]]),
        ("fc @ dense.T + fc@dense[0]", W * 2 @ (W - 1).T + W * 2 @ (W - 1)[0]),
        ("fc.reshape(-1) + reshape(fc, (4,)) + fc.view(fc.size(0) * 2)", W.ravel() * 6),
        ("cube.transpose(-2, -1) + cube.mT + np.transpose(cube, (0, 2, 1))", 3 * CUBE.swapaxes(1, 2)),
        ("cube.transpose(2, 0, 1) + cube.permute(2, 0, 1)", 2 * CUBE.transpose(2, 0, 1)),
        ("F.softmax(fc * 1000, dim=0) + softmax([0, -inf])", [[1, 0], [2, 1]]),
        ("torch.where(fc > 0, fc, -1)", [[2, -1], [6, 8]]),
        ("argsort([3, 1, 3, 2]) * 10 + argsort([3, 1, 3, 2], descending=True)", [10, 32, 3, 21]),
        ("topk(fc, 1, dim=0).values + fc.topk(1, 0).indices + topk(fc, 1, 0)", [[13, 17]]),
        ("0.1.std() + 0.1[0, 0] + 0.1 + 0.sum()", (W * 19).std(ddof=1) + 19.1 + 30),
        ("words == 'x'", [True]),
        ("9 ** 9 ** 9 ** 9", np.inf),
    ],
)
def test_an_expression_gives_its_answer(text, wanted):
    np.testing.assert_allclose(value(text), wanted, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("fc.wieght", "wieght"),
        ("nothing + 1", "no tensor is named 'nothing'"),
        ("__import__('os')", "unknown function"),
        ("fc.__class__", "no tensor or attribute"),
        ("fc.tofile(1)", "unknown function"),
        ("fc.sum(out=fc)", "takes x, axis"),
        ("[fc for fc in fc]", "no tensor is named"),
        ("[1, 2] * 2", "repeat the list"),
        ("fc << 1", "expressions allow"),
        ("fc > 0 and 1", r"add .any\(\)"),
        ("words + 1", "holds no numbers"),
        ("fc[2]", "out of bounds"),
        ("prev(prev(fc))", "cannot be nested"),
        ("long[:, None] * long", "slice it first"),
        ("void.sum(0)", "slice it first"),
        ("long[:, None] @ long[None]", "slice it first"),
        ("long @ fc", "do not fit a matrix product"),
        ("fc.reshape(3)", "cannot reshape"),
        ("fc.reshape(0.5)", "integer"),
        ("fc.softmax(out=1)", "takes x, axis"),
        ("fc.topk(3)", "cannot take 3 of 2"),
        ("fc.topk(1)[2]", "indices"),
        ("std(0.1)", "write `0.1` in backticks"),
        ("fc == 'x'", "is a string"),
        ("-" * 100 + "1", "levels deep"),
        ("(" * 900 + ")" * 900, "not a valid expression"),
        ("1+" * limits.EXPRESSION_LENGTH, "at most"),
        (" ", "empty"),
    ],
)
def test_anything_else_is_refused_with_its_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        value(text)


@pytest.mark.parametrize(
    ("library", "text", "wanted"),
    [
        ("torch", "[fc.weight.var(), var(fc.weight), torch.var(fc.weight), np.var(fc.weight)]", [7, 7, 7, 5.25]),
        ("torch", "[ops.var(fc.weight), fc.weight.detach().cpu().numpy().var()]", [5.25, 5.25]),
        ("jax", "[fc.weight.var(), var(fc.weight), torch.var(fc.weight)]", [5.25, 5.25, 7]),
        ("torch", "[median(fc.weight), norm(fc.weight, 1), torch.linalg.norm(fc.weight, 1)]", [1, 10, 6]),
        ("jax", "[median(fc.weight), norm(fc.weight, 1), size(cube)]", [2, 6, 24]),
        ("tensorflow", "[median(fc.weight), norm(fc.weight, 1), (fc > 0).mean(), argmax(fc)]", [2, 10, 0.75, 3]),
        ("torch", "fc.weight.max(1)[0] + fc.weight.max(dim=1, keepdim=True).indices", [[1, 4], [2, 5]]),
        ("jax", "fc.weight.max(1)[0] + fc.weight.transpose(0, 1)", W + 1),
        ("torch", "(fc.weight > 0).float().sum().item() + len(cube) + fc.weight[fc.weight < 0]", [3]),
        ("torch", "fc is not None and cube.shape == (2, 3, 4) and max(loss, 0.5) and fc.dtype == torch.float64", True),
        (
            "torch",
            "[(fc.half() * 1e4).max(), (fc.half() / 65536).max(), (fc.float() * 1e30).std() < inf]",
            [np.inf, 2**-13, 1],
        ),
        ("torch", "cube[0, :, [1, 2]]", CUBE[0][:, 1:3]),
        ("torch", "[fc[fc > 9].mean(), loss.std(), 2**70 // 2**69, True + True]", [np.nan, np.nan, 2, 2]),
    ],
)
def test_what_people_paste_gives_their_frameworks_answer(library, text, wanted):
    np.testing.assert_allclose(value(text, library), wanted)


def test_a_result_of_any_dtype_is_assigned_or_refused():
    short = value("fc.bfloat16()")
    assert slicing.assigned(W, "", short).tolist() == (2 * W).tolist()
    with pytest.raises(ValueError, match="holds no numbers"):
        slicing.assigned(short, "", value("fc.dtype"))


def test_a_narrow_range_has_the_digits_that_tell_its_ends_apart_and_a_cut_string_says_so():
    assert "range [1.1, 1.10023] mean 1.1001" in evaluation.show(value("1.1 + cube / 1e5"))
    assert evaluation.show(np.array(b"a" * 81, object)).endswith("a'…")


def test_a_shape_is_shown_as_a_list_even_without_axes():
    assert [evaluation.show(value(text)) for text in ("loss.shape", "cube.shape")] == ["[]", "[2, 3, 4]"]


ARITHMETIC = st.recursive(
    st.sampled_from(["fc", "dense", "2.5", "fc[0]", "dense.max()"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner) | inner.map("abs({})".format),
    max_leaves=8,
)


@given(ARITHMETIC)
def test_any_arithmetic_matches_python(text):
    np.testing.assert_allclose(value(text), eval(text, dict(NOW)))


TOKENS = [
    "fc",
    ".",
    "weight",
    "(",
    ")",
    "[",
    "]",
    ":",
    ",",
    "1",
    "-",
    "**",
    "sum",
    "prev",
    "`",
    " ",
    "and",
    "<",
    "words",
    "@",
    "$",
    "'",
    "topk",
    "reshape",
    "transpose",
    "softmax",
    "size",
    "0.1",
]


@given(st.lists(st.sampled_from(TOKENS), max_size=10).map("".join) | st.text(max_size=10))
def test_any_text_gives_a_result_or_a_reason(text):
    with contextlib.suppress(ValueError):
        assert evaluation.show(value(text))
