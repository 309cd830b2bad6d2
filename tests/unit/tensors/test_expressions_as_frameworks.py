"""Random expressions give what the real framework gives, in value, shape and dtype, unless one of the two refuses.

Every function is tried in every spelling that the framework has. `EXPRESSION_CASES` sets the number of cases for each.
"""

import functools
import math
import os
import random
import warnings

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

from tb_debugger_plugin.tensors import evaluation, expressions, functions
from tb_debugger_plugin.tensors.dtypes import computable
from tb_debugger_plugin.tensors.libraries import PREFIXES, OperandInfo

CASES = int(os.environ.get("EXPRESSION_CASES", "0"))
SHAPES = [(), (4,), (4, 4), (3, 4), (3, 4), (2, 1, 4), (2, 3, 4)]
DTYPES = ["float32"] * 5 + ["float16", "bfloat16", "float64", "int32", "int64", "int8", "uint8", "bool"]
ARGUMENTS = """0 0 1 1 -1 -1 -2 2 3 0.5 1e5 True False None y y (0,1) (1,0) (-1,) [2,0,1] (2,-1) inf 'fro' 'nuc'
'DESCENDING' 'float16' L.int32 L.float32 float x>0"""
KEYWORDS = """axis=0 axis=-1 axis=(0,1) dim=1 dim=(0,-1) keepdim=True keepdims=True ddof=1 correction=0 unbiased=False
p=1 ord=1 ord=inf descending=True largest=False k=2 decimals=1 min=0 max=1 dtype=L.float32 dtype=L.int32 start_dim=1"""
OPERANDS = ["x", "x", "y", "y", "2", "-3", "0.1", "65536.0", "True", "x.shape[0]"]
OPERATORS = "+ - * / // % ** @ & | ^ < <= > >= == !=".split()  # noqa: SIM905
INDICES = "0 -1 : 1: ::2 ::-1 ... None [1,0] [0] x>0 y>0 x[0]>0 x[...,0]>0 i i[0] :i[0]".split()  # noqa: SIM905
OTHERS = (
    "-x +x ~x x.T x.mT x.data x.shape x.ndim x.size len(x) abs(x) float(x) int(x) bool(x) round(x) x.shape==y.shape"
)
OTHERS += " max(x,y) min(x,1) x.shape[1:]+(2,) np.abs(x).std() x.numpy().std() math.sqrt(x) x.max(0)[1] x.sort().values"


@functools.cache
def framework(name):
    """Return the library of its tensors, a way to make one, and the names that a program would have."""
    if name == "numpy":
        pytest.importorskip("numpy", "2", "the dtypes of results follow NumPy 2")
        return "numpy", np.array, {"np": np, "L": np}
    if name == "torch":

        def make(array):
            return torch.tensor(computable(array)).to(getattr(torch, array.dtype.name))

        return "torch", make, {"torch": torch, "F": torch.nn.functional, "L": torch}
    if name == "jax":
        jax = pytest.importorskip("jax")
        return "jax", jax.numpy.array, {"jax": jax, "jnp": jax.numpy, "L": jax.numpy}
    if name == "tensorflow":
        return "tensorflow", tf.constant, {"tf": tf, "L": tf}
    library, make, _ = framework(keras.backend.backend())
    return library, make, {"ops": keras.ops, "L": np}


def as_numpy(value):
    if hasattr(value, "requires_grad") and "bfloat16" in str(value.dtype):
        return value.float().numpy().astype(ml_dtypes.bfloat16)
    return np.asarray(value.as_list() if hasattr(value, "as_list") else value)


def draw(rng, shape, dtype):
    """Return distinct numbers, since ties have no sure order. One float in five has a NaN or an Inf."""
    array = np.array(rng.sample(range(0 if dtype == "uint8" else -12, 25), math.prod(shape))).reshape(shape)
    if "float" in dtype:
        array = np.array(array / rng.choice([2, 8]))
        if rng.random() < 0.2:
            array.flat[rng.randrange(array.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return np.array(array > 0 if dtype == "bool" else array, getattr(ml_dtypes, dtype, dtype))


def forms(name, rng):
    """Yield functions that each write random expressions of one kind."""
    _, make, names = framework(name)

    def call(head, *given):
        positional = rng.choices(ARGUMENTS.split(), k=rng.choice([0, 0, 1, 1, 1, 2, 2, 3]))
        keywords = rng.sample(KEYWORDS.split(), rng.choice([0, 0, 0, 1, 1, 2]))
        return f"{head}({', '.join([*given, *positional, *keywords])})"

    for prefix in (each for each in PREFIXES if each.partition(".")[0] in names and "numpy" not in each):
        for function in sorted(functions.BY_NAME):
            if callable(getattr(eval(prefix, dict(names)), function, None)):
                yield functools.partial(call, f"{prefix}.{function}", "x > 1" if function == "where" else "x")
    if name != "keras":
        tensor = make(np.ones(1, "float32"))
        yield from (functools.partial(call, f"x.{each}") for each in sorted(functions.BY_NAME) if hasattr(tensor, each))
        for sign in OPERATORS:
            yield lambda sign=sign: f"({rng.choice(OPERANDS)}) {sign} ({rng.choice(OPERANDS[:4])})"
            yield lambda sign=sign: f"x {sign} ({rng.choice(OPERANDS)})"
        yield from [lambda: f"x[{', '.join(rng.choices(INDICES, k=rng.randint(1, 3)))}]"] * 20
        yield from (lambda text=text: text for text in OTHERS.split())


def ours(text, arrays, library):
    parsed = expressions.parse(text, lambda name: name if name in arrays else None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # In a condition, a warning would be the program's.
        return evaluation.evaluate(parsed, lambda name, _: arrays[name], lambda _: OperandInfo(library), 0)


def difference(name, text, arrays):
    """Return how the two answers differ, or None if either side refuses."""
    library, make, names = framework(name)
    text = text.replace("L.", f"{names['L'].__name__.replace('tensorflow', 'tf')}.")
    scope = {**names, "np": np, "numpy": np, "math": math, "inf": math.inf}
    try:
        ours(text, arrays, library)
        tensors = {key: make(each) for key, each in arrays.items()}
        arrays = {key: as_numpy(each).copy() for key, each in tensors.items()}
        found = ours(text, arrays, library)
    except ValueError:
        return None
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            real = eval(text, scope | tensors)
            if isinstance(real, list | tuple) and len(real) == 2 and np.ndim(real[0]) + hasattr(real[0], "dtype"):
                is_pair = not isinstance(real[0], list)
                pairs = zip((found, ours(f"{text}[1]", arrays, library)), real, strict=True) if is_pair else None
            else:
                pairs = None
            pairs = [(each, as_numpy(other), hasattr(other, "dtype")) for each, other in pairs or [(found, real)]]
    except Exception:
        return None
    if pairs[0][1].dtype.kind in "OU":  # It works in place, or gives no number.
        return None
    has_ties = arrays["x"].dtype == bool or not np.isfinite(computable(arrays["x"])).all()
    for found, wanted, has_dtype in pairs[: 1 if has_ties else 2]:
        is_short = any(each.dtype.name in ("float16", "bfloat16") for each in (wanted, *arrays.values()))
        tolerance = 0.04 if is_short else 1e-4
        is_same = found.shape == wanted.shape and np.allclose(
            computable(found), computable(wanted), tolerance, tolerance / 2, True
        )
        # Keras's dtypes vary with its backend, and integers of 32 bits or more are not told apart.
        is_wide = all(each.dtype.kind in "iu" and each.itemsize >= 4 for each in (found, wanted))
        if not is_same or (has_dtype and name != "keras" and not is_wide and found.dtype != wanted.dtype):
            return f"{text} with x={arrays['x']!r}, y={arrays['y']!r} gives {found!r}, not {wanted!r}"
    return ""


@pytest.mark.parametrize(("name", "cases"), [("numpy", 2), ("torch", 3), ("jax", 1), ("tensorflow", 1), ("keras", 1)])
def test_random_expressions_agree(name, cases):
    rng, compared = random.Random(0), []
    for form in forms(name, rng):
        if not CASES and name == "jax" and rng.random() > 0.15:  # It compiles each case.
            continue
        outcomes = []
        for _ in range(20 * (CASES or cases)):
            shape = rng.choice(SHAPES)
            dtypes = [each for each in DTYPES if (name, each) != ("numpy", "bfloat16")]
            x = draw(rng, shape, rng.choice(dtypes))
            y = draw(rng, rng.choice([shape, shape, shape[-1:], ()]), rng.choice([x.dtype.name, rng.choice(dtypes)]))
            if (outcome := difference(name, form(), {"x": x, "y": y, "i": np.array([1, 0], "int32")})) is not None:
                outcomes.append(outcome)
            if len(outcomes) == (CASES or cases):
                break
        compared += outcomes
    assert not any(compared), "\n".join(filter(None, compared))
    assert len(compared) > 10 * cases
