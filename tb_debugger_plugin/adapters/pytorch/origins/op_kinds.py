"""What each ATen op can do to a finite value, worked out once from its schema."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from .. import private

# They fill, copy or select: a NaN or an Inf that they give was handed to them.
_MOVES = """
alias_copy cat clone constant_pad_nd copy diag_embed diagonal_backward embedding expand_copy fill flip full full_like
gather index index_copy index_fill index_select masked_fill masked_scatter masked_select max_pool2d_with_indices
max_pool3d_with_indices new_full new_ones new_zeros ones ones_like repeat roll scalar_tensor select_backward
select_scatter slice_backward slice_scatter sort stack take topk tril triu where zero zeros zeros_like
abs amax amin bernoulli clamp clamp_max clamp_min hardtanh hardtanh_backward max maximum min minimum neg rand
rand_like randn randn_like relu sigmoid sign tanh threshold_backward max_pool2d_with_indices_backward uniform
"""
# Their outputs are views or hold nothing yet, and stray bytes must not be taken for a NaN.
_NOTHING = """
empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize set _unsafe_view _efficientzerotensor
"""
# Their schemas call them views, but they may copy. Only in inference mode do they come whole.
_MAY_COPY = frozenset({"to", "reshape", "reshape_as", "flatten", "contiguous"})
_IGNORES_TARGET = frozenset({"copy", "fill", "zero", "uniform", "normal", "bernoulli", "exponential", "random"})
# These kernels pass scratch space on to a later op, which holds Infs or stray bytes when all is well. Only so
# many of their results, counted from the first, are numbers. The arguments that take such space back go by name.
_RESULTS = {
    r"_(scaled_dot_product|efficient|flash|cudnn)\w*_attention(_forward|_for_cpu|_overrideable)?": 1,
    r"_cudnn_rnn|miopen_rnn": 3,
    r"_ctc_loss|all_gather_copy_in": 1,  # FSDP fills only this rank's part of the buffer that it gathers into.
}
_SCRATCH = frozenset({"logsumexp", "reserve", "log_alpha", "all_gather_output"})
_MOVING, _EMPTY = frozenset(_MOVES.split()), frozenset(_NOTHING.split())


@dataclass(frozen=True, slots=True)
class OpKind:
    """What the tracer needs to know of one op."""

    op: Any  # Held, so that its id stays its own.
    run: Callable[..., Any]
    name: str
    role: Literal["nothing", "moves", "computes", "collective"]
    written: tuple[int | str, ...] = ()  # The positions, or for `out=` the names, of the arguments it writes to.
    reads_target: bool = False
    is_batch_norm: bool = False  # In training it writes its running statistics, though its schema does not say so.
    allocates: bool = False  # A kernel that bypasses the dispatcher may write to its output.
    is_harmless: Callable[[Any, Any], bool] | None = None  # With these arguments it cannot overflow.
    results: int | None = None  # Its later results are scratch space.
    scratch: tuple[int, ...] = ()  # So are the arguments at these positions.
    refuses_numbers: int = 0  # Its first arguments, so many, must be tensors.


def classify(op: Any) -> OpKind:
    schema = private.schema_of(op)
    if schema is None:
        return OpKind(op, op, str(op), "nothing")
    space, _, name = schema.name.partition("::")
    kind = partial(OpKind, op, private.kernel_of(op), name, refuses_numbers=private.leading_tensors(op))
    plain = name.removesuffix("_")
    written = tuple(
        argument.name if argument.kwarg_only else place
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    if "c10d" in space:
        return kind("collective")
    if (
        (op.is_view and name not in _MAY_COPY)
        or plain in _EMPTY
        or not (written or gives_tensors)
        or space == "profiler"
    ):
        return kind("nothing", allocates="empty" in plain)
    reads_target = any(isinstance(each, int) for each in written) and plain not in _IGNORES_TARGET
    role: Literal["moves", "computes"] = "moves" if plain in _MOVING and space == "aten" else "computes"
    is_batch_norm = "batch_norm" in name and "backward" not in name
    is_harmless = _HARMLESS.get(plain) if space == "aten" else None
    results = next((count for pattern, count in _RESULTS.items() if re.fullmatch(pattern, name)), None)
    scratch = tuple(place for place, argument in enumerate(schema.arguments) if argument.name in _SCRATCH)
    allocates = "zeros" in plain
    return kind(role, written, reads_target, is_batch_norm, allocates, is_harmless, results, scratch)


def _with_small_number(args: Any, kwargs: Any) -> bool:
    return len(args) == 2 and not kwargs and type(args[1]) in (int, float) and -1 <= args[1] <= 1


def _with_large_number(args: Any, kwargs: Any) -> bool:
    return len(args) == 2 and not kwargs and type(args[1]) in (int, float) and 1 <= abs(args[1]) < 1e4


def _between(args: Any, kwargs: Any) -> bool:
    return len(args) == 3 and type(args[2]) in (int, float) and 0 <= args[2] <= 1


# Optimizers and moving averages are full of these: a decay, an epsilon, a step count.
_HARMLESS = {"add": _with_small_number, "sub": _with_small_number, "mul": _with_small_number, "div": _with_large_number}
_HARMLESS |= {"lerp": _between, "_foreach_lerp": _between, "_foreach_mul": _with_small_number}
