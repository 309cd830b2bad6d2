"""What each ATen op can do to a finite value, worked out once from its schema."""

from dataclasses import dataclass
from typing import Any, Literal

from . import private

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
_NOTHING = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize set _unsafe_view"
_IGNORES_TARGET = frozenset({"copy", "fill", "zero", "uniform", "normal", "bernoulli", "exponential", "random"})
_MOVING, _EMPTY = frozenset(_MOVES.split()), frozenset(_NOTHING.split())


@dataclass(frozen=True, slots=True)
class OpKind:
    name: str
    role: Literal["nothing", "moves", "computes", "collective"]
    written: tuple[int | str, ...] = ()  # The positions, or for `out=` the names, of the arguments it writes to.
    reads_target: bool = False
    is_batch_norm: bool = False


def classify(op: Any) -> OpKind:
    schema = private.schema_of(op)
    if schema is None:
        return OpKind(str(op), "nothing")
    space, _, name = schema.name.partition("::")
    plain = name.removesuffix("_")
    written = tuple(
        argument.name if argument.kwarg_only else place
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    if "c10d" in space:
        return OpKind(name, "collective")
    if op.is_view or plain in _EMPTY or not (written or gives_tensors) or space == "profiler":
        return OpKind(name, "nothing")
    reads_target = any(isinstance(each, int) for each in written) and plain not in _IGNORES_TARGET
    role: Literal["moves", "computes"] = "moves" if plain in _MOVING and space == "aten" else "computes"
    return OpKind(name, role, written, reads_target, "batch_norm" in name and "backward" not in name)
