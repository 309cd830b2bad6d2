"""Every use of JAX's private API. A test fails when one of them moves."""

import functools
import os
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import api, core, pjit, source_info_util, traceback_util, tree_util
from jax._src.interpreters import ad, batching, mlir, partial_eval
from jax._src.lax import lax
from jax._src.lax.control_flow import loops
from jax._src.lib import _jax, jax_jit
from jax._src.sharding_impls import UNSPECIFIED

from ...agent.stacks import RawStack

__all__ = ["UNSPECIFIED", "ad", "api", "batching", "core", "mlir", "partial_eval", "pjit"]

# `jax.jit` looks this up in `pjit` at each use, so it also serves an early `from jax import jit`.
MAKE_JIT = "make_jit"
# The functions that `jax.grad` and `jax.value_and_grad` return look this up in `api` at each call.
VJP = "_vjp" if hasattr(api, "_vjp") else "vjp"  # JAX 0.10.0 has the former.
TRACES_FOR_JIT = "_trace_for_jit"
# Called eagerly, these primitives run a jaxpr that no `jax.jit` of the program's has wrapped.
LOOPS = (loops.scan_p, loops.while_p)
PjitFunction = _jax.PjitFunction
Tracer = core.Tracer
compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = jax.jit
is_eager: Callable[[], bool] = core.trace_state_clean
unit_cotangent = lax._one_vjp
source_here = source_info_util.current
scope = source_info_util.extend_name_stack  # The equations traced inside it have this very name object in their stack.

_Array = _jax.ArrayImpl
_Named = jax.sharding.NamedSharding
_REGISTRY = tree_util.tracing_registry
_JAX = os.path.dirname(jax.__file__) + os.sep
_BODIES = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}


class JitOptions(NamedTuple):
    """What the user asked of `jax.jit`, for the flat arguments and results. Each is empty where nothing was asked."""

    donated: tuple[bool, ...] = ()
    in_shardings: tuple[Any, ...] = ()
    out_shardings: tuple[Any, ...] = ()
    compiler_options: tuple[tuple[str, Any], ...] = ()


class Traced(NamedTuple):
    """What JAX has made of a jitted function for the arguments of one call."""

    name: str
    jaxpr: Any
    options: JitOptions
    argument_names: Sequence[str]
    out_tree: Any
    constants: list[Any]


def _traced(params: dict[str, Any], argument_names: Sequence[str], out_tree: Any, constants: list[Any]) -> Traced:
    keys = "donated_invars", "in_shardings", "out_shardings", "compiler_options_kvs"
    options = JitOptions(*(tuple(params[key]) for key in keys))
    return Traced(params["name"], params["jaxpr"], options, argument_names, out_tree, constants)


def trace(jitted: Any, args: Any, kwargs: Any) -> tuple[Traced, list[Any]]:
    """Return the trace for these arguments, and their leaves. That leaves the call itself nothing to trace.

    JAX is slow to work out the leaves' types, so the result goes into its own cache under a quicker key. It is then
    dropped whenever JAX's traces are.
    """
    info = jitted._jit_info
    named = tuple(kwargs.values()), tuple(kwargs)
    signature, leaves = jax_jit.parse_arguments(args, *named, info.static_argnums, info.static_argnames, _REGISTRY)
    # Only a named sharding is part of an array's type. The others are slow to hash, since that is done in Python.
    kinds = [
        _kind_of(each) if type(each) is not _Array else (each.aval, type(each._sharding) is _Named and each._sharding)
        for each in leaves
    ]
    entry = pjit._infer_params_cached(jitted._fun, info, signature, tuple(kinds), None)
    if entry.pjit_params is None:
        found = pjit._infer_params(jitted._fun, info, args, kwargs)[0]
        entry.pjit_params = _traced(found.params, found.arg_names, found.out_tree, found.consts)
    traced: Traced = entry.pjit_params
    return traced, traced.constants + leaves if traced.constants else leaves


def _kind_of(leaf: Any) -> object:
    if (key_data := getattr(leaf, "_base_array", None)) is not None:
        return leaf._impl, key_data.aval
    if type(leaf) is np.ndarray:
        return leaf.shape, leaf.dtype
    try:
        return type(leaf), jax.typeof(leaf)
    except (TypeError, OverflowError):  # JAX has a better error for it.
        return type(leaf)


def traced_of(stage: Any) -> Traced:
    """Return the same for what `jitted.trace` gives."""
    names = stage.jaxpr.jaxpr.debug_info.arg_names or [""] * len(stage.jaxpr.in_avals)
    return _traced(stage._params, names, stage.out_tree, [])


def fun_of(jitted: Any) -> Any:
    return getattr(jitted, "_fun", None)


def twin_of(jitted: Any) -> Any:
    """Return a function that is jitted in the same way, and shares none of this one's traces."""
    return pjit._cpp_pjit(functools.wraps(jitted._fun)(functools.partial(jitted._fun)), jitted._jit_info)


def divert(jitted: Any, target: Callable[..., Any]) -> Callable[[], None]:
    """Send the calls of a jitted function to `target`, wherever the program holds it. The result undoes that.

    JAX's C++ dispatcher calls a Python function when it has no executable at hand, and this one never gives it any.
    """
    cell = jitted.__getstate__()["cache_miss"].__closure__[0]
    own = cell.cell_contents

    def put(function: Callable[..., Any]) -> None:
        cell.cell_contents = function
        jitted._clear_cache()

    put(lambda *args, **kwargs: (target(*args, **kwargs), None, False))
    return functools.partial(put, own)


def is_in_jax(path: str) -> bool:
    return path.startswith(_JAX)


def is_jitted_by_jax(frame: FrameType | None) -> bool:
    """Return whether JAX called `make_jit` for itself from this frame, as it does for each eager primitive."""
    while frame and frame.f_code.co_filename in (api.__file__, pjit.__file__, traceback_util.__file__):
        frame = frame.f_back
    return frame is None or is_in_jax(frame.f_code.co_filename)


def differentiated_arguments(frame: FrameType) -> tuple[Any, tuple[int, ...]] | None:
    """Return the function and the places of its weights, if `frame` is `jax.value_and_grad` at work."""
    if frame.f_code.co_name != "value_and_grad_f":
        return None
    places = frame.f_locals["argnums"]
    return frame.f_locals["fun"], (places,) if isinstance(places, int) else tuple(places)


def begins_jaxpr(frame: FrameType) -> bool:
    return frame.f_code.co_name.startswith("trace_to_jaxpr") and is_in_jax(frame.f_code.co_filename)


def innermost_sink() -> Any:
    """Return the trace that ops end up in, beneath transformations such as `grad` and `vmap`."""
    found = core.trace_ctx.trace
    while not is_staging(found) and (parent := getattr(found, "parent_trace", None)) is not None:
        found = parent
    return found


def is_staging(sink: Any) -> bool:
    return isinstance(sink, partial_eval.DynamicJaxprTrace)


def staging_trace_of(item: object) -> Any:
    """Return the trace that is still building the jaxpr in which the item is a variable, if there is one."""
    is_staged = isinstance(item, partial_eval.DynamicJaxprTracer)
    return trace if is_staged and (trace := item._trace).is_valid() else None  # type: ignore[attr-defined]


def scopes_of(equation: Any) -> list[str]:
    return [each.name for each in equation.source_info.name_stack.stack]


def frames_of(equation: Any) -> RawStack:
    """Return the frames that traced the equation, from the innermost out to the function of its jaxpr."""
    traceback = equation.source_info.traceback
    return list(zip(*traceback.raw_frames(), strict=True)) if traceback else []


def body_of(equation: Any) -> Any:
    """Return the jaxpr of an equation that just calls one, and None for any other."""
    key = _BODIES.get(equation.primitive.name)
    return key and equation.params[key]


def inner_jaxprs(equation: Any) -> list[Any]:
    return list(core.jaxprs_in_params(equation.params))


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr that may be closed as an open one and its constants."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def is_recomputation(equation: Any) -> bool:
    """Return whether it is the part of the backward pass in which `jax.checkpoint` runs its forward pass again."""
    return equation.primitive.name == "remat2" and bool(equation.params["differentiated"])


def is_recomputed(equation: Any) -> bool:
    return "rematted_computation" in scopes_of(equation)


def has_mutable_arguments(jaxpr: Any) -> bool:
    variables = [*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars]
    return bool(jaxpr.jaxpr.is_high) or not all(type(each.aval) is core.ShapedArray for each in variables)


def bind(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """Apply the equation's primitive, under its own source line. It never donates an input."""
    params = equation.primitive.get_bind_params(equation.params)
    source = equation.source_info
    if any(params.get("donated_invars", ())):
        params = params | {"donated_invars": (False,) * len(inputs)}
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        outputs = equation.primitive.bind(*inputs, **params)
    return list(outputs) if equation.primitive.multiple_results else [outputs]


def concrete_value(tracer: Any) -> Any:
    """Return the numbers behind a tracer of an eager `grad`, or None for one of `jit`."""
    return tracer.to_concrete_value()


def is_differentiating() -> bool:
    """Return whether a `grad` surrounds this code, also from outside a `jit` or a loop that is being traced."""
    found = core.trace_ctx.trace
    while found is not None and not isinstance(found, ad.LinearizeTrace | ad.JVPTrace):
        found = getattr(found, "parent_trace", None)
    return found is not None


def is_library_call(equation: Any) -> bool:
    """Return whether the equation calls a function of JAX's own, such as `jnp.where`."""
    body = body_of(equation)
    return bool(body) and is_in_jax(opened(body)[0].debug_info.func_filename or "")


def whole_value(tracer: Any) -> Any:
    """Return the array behind a tracer of eager transformations, with the axes of any `vmap` first."""
    if isinstance(tracer, batching.BatchTracer) and (whole := whole_value(tracer.val)) is not None:
        with core.eval_context():
            return jax.numpy.moveaxis(whole, tracer.batch_dim, 0) if tracer.batch_dim else whole
    return whole_value(getattr(tracer, "primal", None)) if isinstance(tracer, Tracer) else tracer


def as_given(operand: Any) -> Any:
    """Return the program's own NumPy array if it has the same numbers, since JAX wraps one anew for each op."""
    base = getattr(operand, "base", None) if isinstance(operand, np.ndarray) else None
    is_same = type(base) is np.ndarray and (base.shape, base.dtype) == (operand.shape, operand.dtype)
    return base if is_same and base.strides == operand.strides else operand  # type: ignore[union-attr]


def with_own_lines(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Return a custom derivative whose ops have their own lines. JAX would place them at the function's call."""

    @functools.wraps(rule)
    def placed(*args: Any, **kwargs: Any) -> Any:
        with source_info_util.user_context(None):  # This puts the outer context back as it ends.
            names = source_info_util.current_name_stack()
            source_info_util._source_info_context.context = source_info_util.SourceInfo(None, names)
            return rule(*args, **kwargs)

    return placed
