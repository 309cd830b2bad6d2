"""One plain sentence on why an op gave a NaN or an Inf, judging by its inputs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....tensors.dtypes import Array, real
from .origins import bad_rows, listed


@dataclass(frozen=True)
class Facts:
    """The facts about the origin op that a cause is drawn from."""

    op: str
    kernel: str
    phase: str
    inputs: list[Array | None]  # None where the value is gone.
    dtype: str
    is_nan: bool
    ignored_labels: int = 0
    labels: Sequence[str] = ()  # Of the inputs.

    def numbers(self, place: int) -> Array:
        """Return an input's numbers, or none if there is no such input."""
        array = self.inputs[place] if -len(self.inputs) <= place < len(self.inputs) else None
        return np.empty(0) if array is None else real(array)


def of_entry(what: str, array: Array | None, with_rows: bool) -> str:
    if array is None:
        return f"No op computed it: {what} already held non-finite values."
    numbers = real(array)
    counts = {"NaN": np.count_nonzero(np.isnan(numbers)), "Inf": np.count_nonzero(np.isinf(numbers))}
    held = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "non-finite values"
    rows = f", in {listed('row', bad_rows(array))}" if with_rows and array.ndim and any(counts.values()) else ""
    return f"No op computed it: {what} already held {held} among {array.size:,} elements{rows}."


@np.errstate(all="ignore")
def of_op(facts: Facts) -> str:
    kernel = re.sub(r"^_?(foreach_)?|_|v\d$", "", facts.kernel.lower())
    found = (explain(facts) for pattern, explain in _CAUSES if re.fullmatch(pattern, kernel))
    sentence = next(filter(None, found), None) or _from_infinities(facts) or _overflow(facts)
    if facts.phase == "backward" and facts.op != facts.kernel:
        if re.search("eig|svd", facts.op.lower()) and sentence.startswith("division by 0"):
            values = "eigenvalues" if "eig" in facts.op.lower() else "singular values"
            return f"The matrix has repeated {values}, and the gradient of {facts.op} divides by their differences."
        if re.search("sqrt|pow|norm|std|dist", facts.op.lower()) and re.match(r"\S+ (by|of) 0", sentence):
            return f"The gradient of {facts.op} is infinite at 0 ({sentence})."
        return f"In the gradient of {facts.op}: {sentence}."
    return f"{sentence}."


def _count(cause: str, where: Array, what: str) -> str | None:
    found = int(np.count_nonzero(where))
    return f"{cause}: {found:,} of {np.size(where):,} {what}" if found else None


def _log(facts: Facts) -> str | None:
    x = facts.numbers(-1)
    edge = -1 if "1p" in facts.kernel.lower() else 0
    negative = _count("log of a negative number", x < edge, f"inputs are below {edge}")
    return negative or _count("log of 0", x == edge, f"inputs are {edge}")


def _root(facts: Facts) -> str | None:
    x = facts.numbers(0)
    negative = _count("square root of a negative number", x < 0, "inputs are below 0")
    return negative or _count("division by 0", x == 0, "inputs are 0")


def _variance(facts: Facts) -> str | None:
    """Recognise a negative variance among a batch norm's statistics, where it is the last vector."""
    place = max((at for at, each in enumerate(facts.inputs) if each is not None and each.ndim == 1), default=None)
    if place is None or not facts.is_nan or facts.phase != "forward":
        return None
    name = facts.labels[place] if facts.labels else ""
    if not re.search("var", name):  # In training it is given no statistics, and that vector is its bias.
        return None
    return _count("square root of a negative variance", facts.numbers(place) < 0, f"values of {name} are below 0")


def _division(place: int) -> Callable[[Facts], str | None]:
    def explain(facts: Facts) -> str | None:
        cause = "division of 0 by 0" if facts.is_nan and facts.phase != "backward" else "division by 0"
        return _count(cause, facts.numbers(place) == 0, "divisors are 0")

    return explain


def _power(facts: Facts) -> str | None:
    base, exponent = facts.numbers(0), facts.numbers(1)
    if not (base.size and exponent.size):
        return None
    root = _count("fractional power of a negative number", (base < 0) & (exponent % 1 != 0), "bases are below 0")
    return root or _count("division by 0", (base == 0) & (exponent < 0), "bases of a negative power are 0")


def _exp(facts: Facts) -> str | None:
    x = facts.numbers(0)
    limit = {"float16": 11.09, "float64": 709.78}.get(facts.dtype, 88.72)
    return _count(f"exp overflows {facts.dtype}", x > limit, f"inputs are above {limit}, up to {x.max(initial=0):.4g}")


def _masked_row(facts: Facts) -> str | None:
    """Recognise a fully masked row. A softmax that is written out subtracts each row's maximum or its logsumexp."""
    x = np.atleast_1d(facts.numbers(0))
    axes = reversed(range(x.ndim if x.size > 1 else 0))
    found = (_count("softmax of a fully masked row", (x == -np.inf).all(axis), "rows are all -Inf") for axis in axes)
    return next(filter(None, found), None)


def _softmax(facts: Facts) -> str | None:
    return _masked_row(facts) or _count("softmax of +Inf", facts.numbers(0) == np.inf, "inputs are +Inf")


def _labels(facts: Facts) -> str | None:
    logits, labels = facts.numbers(0), facts.numbers(1)
    classes = logits.shape[-1] if logits.ndim else 0
    outside = (labels < 0) | (labels >= classes)
    return _count("label out of range", outside, f"labels are outside 0 to {classes - 1}") if classes else None


def _index(facts: Facts) -> str | None:
    """Recognise an index that is out of range, for which JAX raises no error."""
    if not (facts.is_nan and np.isfinite(facts.numbers(0)).all() and facts.numbers(1).size):
        return None
    shape, largest = list(facts.numbers(0).shape), int(facts.numbers(1).max())
    return f"index out of range, for which JAX fills in NaN: the indices reach {largest:,} in an array of shape {shape}"


def _domain(facts: Facts) -> str | None:
    return _count(f"{facts.op} outside its domain", np.abs(facts.numbers(0)) >= 1, "inputs are not between -1 and 1")


def _too_few(facts: Facts) -> str | None:
    x = facts.inputs[0] if facts.inputs else None
    if x is None or not facts.is_nan or not np.isfinite(real(x)).all() or (x.size > 1 and 1 not in x.shape):
        return None
    return f"{facts.op} of too few elements: the input's shape is {list(x.shape)}"


def _all_ignored(facts: Facts) -> str | None:
    """Recognise labels that are all ignored. A trainer may add the losses up and divide by their count itself."""
    count = facts.ignored_labels
    if not (count and facts.is_nan and facts.phase == "forward"):
        return None
    return f"every label is ignored, so the loss is a mean over nothing: {count:,} of {count:,} targets are ignored"


def _ctc(facts: Facts) -> str | None:
    """Recognise too few frames for CTC. Each label takes one, and a repeated label another for the blank before it."""
    targets, frames, lengths = (facts.numbers(place).astype(int) for place in (1, 2, 3))
    if not frames.size or frames.shape != lengths.shape:
        return None
    rows = np.split(targets, np.cumsum(lengths))[:-1] if targets.ndim == 1 else list(targets)
    needed = lengths + [np.count_nonzero(np.diff(row[:length]) == 0) for row, length in zip(rows, lengths, strict=True)]
    short = np.flatnonzero(frames < needed)
    if not short.size:
        return None
    return (
        f"the CTC input is shorter than its target in {listed('row', short.tolist())}: "
        f"an input length of {frames[short[0]]} where the target needs {needed[short[0]]}"
    )


def _from_infinities(facts: Facts) -> str | None:
    every = [facts.numbers(place) for place in range(len(facts.inputs))]
    infinite = max((np.isinf(x) for x in every), key=np.count_nonzero, default=np.empty(0))
    how = "0 times Inf" if "mul" in facts.kernel.lower() else f"{facts.kernel} of Inf has no value"
    return _count(how, infinite, "inputs are infinite")


def _overflow(facts: Facts) -> str:
    largest = max((float(np.abs(facts.numbers(n)).max(initial=0)) for n in range(len(facts.inputs))), default=0)
    if largest > (200 if facts.dtype == "float16" else 1e15):
        return f"{facts.kernel} overflows {facts.dtype}: its inputs reach {largest:.3g}"
    return f"{facts.kernel} gave {'NaN' if facts.is_nan else 'Inf'} from finite inputs"


_CAUSES: list[tuple[str, Callable[[Facts], str | None]]] = [
    ("nllloss.*|div|mean", _all_ignored),
    ("x?log(2|10|1p|y)?", _log),
    ("r?sqrt", _root),
    (".*batchnorm.*", _variance),
    ("(real|floor|true)?(div|divide|mod)|fmod|remainder", _division(1)),
    ("addcdiv", _division(2)),
    ("reciprocal|inv|r?sqrtgrad", _division(0)),
    ("(integer)?pow", _power),
    ("gather", _index),
    ("exp(m1)?|sinh|cosh", _exp),
    ("(log|safe)?softmax", _softmax),
    ("sub", _masked_row),
    ("sparsesoftmaxcrossentropywithlogits", _labels),
    ("acos|asin|atanh", _domain),
    ("mean|std|var|varmean|stdmean", _too_few),
    ("(cudnn)?ctcloss", _ctc),
]
