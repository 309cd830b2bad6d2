"""What each PyTorch function means for a recording, worked out once from its name."""

import functools
import re
from typing import Any, Literal, NamedTuple

# They give no tensor to compute with. A pattern covers `is_cuda` and its like.
_QUERIES = re.compile(
    r"is_\w+|_is_\w+|size|dim|ndimension|numel|nelement|stride|data_ptr|element_size|\w*storage\w*|get_device|has_names"
    r"|__(len|hash|deepcopy|reduce_ex|setstate|dir|dlpack\w*)__|record_stream|share_memory_|_set_grad_enabled"
    r"|_has_compatible_shallow_copy_type|_record_function\w+|register_post_accumulate_grad_hook|device|_parse_to"
)
_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__format__", "__repr__", "is_nonzero"}
_TESTS = frozenset({"isnan", "isinf", "isfinite"})
_IN_PLACE = re.compile(r"\w*[^_]_|__(i(add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor)|setitem)__")
_DRAWS = re.compile(
    "rand|dropout|normal|bernoulli|nomial|uniform|gumbel|rrelu|attention|poisson|exponential|gamma|dirichlet|cauchy"
    "|geometric|fractional|lstm|gru|rnn"
)
# They fill, copy, select or compare, so they matter only if something non-finite is known to be about.
_MOVES = re.compile(
    r"to|cpu|cuda|long|int|bool|float|double|view|reshape|flatten|(un)?squeeze|permute|transpose|contiguous|clone"
    r"|detach|data|cat|stack|arg(max|min)|eq|ne|[lg][te]|rand(n|int|perm)?(_like)?|zero_|(uniform|normal|copy)_"
    r"|pin_memory|arange|ones(_like)?|__(getitem|eq|ne|[lg][te]|invert|and|or)__"
)


class FunctionKind(NamedTuple):
    """What the recorder needs to know of one function."""

    name: str
    # A `read` brings a value to Python. An `allocation` holds nothing yet, and a kernel may fill it unseen.
    role: Literal["query", "read", "allocation", "collective", "gradient", "op"]
    writes: bool = False  # It changes its first argument.
    draws: bool = False  # It may use a random generator.
    only_moves: bool = False
    is_test: bool = False
    is_mode_sensitive: bool = False  # Under a dispatch mode it chooses another algorithm, and gives other bits.


@functools.lru_cache(4096)
def classify(function: Any) -> FunctionKind:
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        return _classify_property(getattr(function.__self__, "__name__", ""), name != "__get__")
    if _QUERIES.fullmatch(name) and name not in _READS:
        return FunctionKind(name, "query")
    if name in _READS:
        return FunctionKind(name, "read")
    if "empty" in name:
        return FunctionKind(name, "allocation")
    if str(getattr(function, "__module__", "")).startswith("torch.distributed"):
        return FunctionKind(name, "collective")
    is_custom = not isinstance(getattr(function, "__module__", "torch"), str) or "_ops" in type(function).__module__
    is_mode_sensitive = name.startswith("linalg_") or name in ("svd", "norm", "nuclear_norm")
    draws, only_moves = is_custom or bool(_DRAWS.search(name)), bool(_MOVES.fullmatch(name))
    writes = bool(_IN_PLACE.fullmatch(name))
    return FunctionKind(name, "op", writes, draws, only_moves, name in _TESTS, is_mode_sensitive)


def _classify_property(name: str, is_set: bool) -> FunctionKind:
    if name in ("grad", "_grad"):
        return FunctionKind("grad", "gradient")
    if name in _TENSOR_PROPERTIES or (is_set and name == "requires_grad"):
        return FunctionKind(name, "op", writes=is_set, only_moves=True)
    return FunctionKind(name, "query")
