"""Every use of the private API of JAX, Flax and Optax.

Importing this looks up what JAX's modules and classes must have. `probe.py` tries out what only a trace can show.
"""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import api, core, pjit, source_info_util, traceback_util, tree_util
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.lax import lax
from jax._src.lib import _jax, jax_jit
from jax._src.sharding_impls import UNSPECIFIED
from jax.extend.core import ClosedJaxpr, jaxprs_in_params, primitives

from ...agent.stacks import RawStack
from ..common.names import require, require_in_code

try:
    from jax._src.random.prng import PRNGKeyArray
except ImportError:  # JAX 0.10.0
    from jax._src.prng import PRNGKeyArray

__all__ = ["UNSPECIFIED", "api", "pjit"]

# `jax.jit` looks this up in `pjit` at each use, so it also serves an early `from jax import jit`.
MAKE_JIT = "make_jit"
# The functions that `jax.grad` and `jax.value_and_grad` return look this up in `api` at each call.
VJP = "_vjp" if "_vjp" in vars(api) else "vjp"  # JAX 0.10.0 has the former.
TRACES_FOR_JIT = "_trace_for_jit"
CALLS_LINEN_METHOD = "_call_wrapped_method"
# The scopes that JAX gives the ops of a derivative, and those that `jax.checkpoint` runs again.
DERIVATIVE = "jvp"
RECOMPUTED = "rematted_computation"
# The attributes in which a function keeps its own derivative rules.
RULES = {jax.custom_jvp: ("jvp",), jax.custom_vjp: ("fwd", "bwd")}
# Called eagerly, these primitives run a jaxpr that no `jax.jit` of the program's has wrapped.
LOOPS = (primitives.scan_p, primitives.while_p)
# The adapter knows these primitives by their names, and reads these of their parameters. `loop_of` reads the loops'.
PARAMETERS = {
    "jit": ("jaxpr", "name", "donated_invars"),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "remat2": ("jaxpr", "differentiated"),
    "scan": (),
    "while": (),
    "cond": ("branches",),
    "integer_pow": ("y",),
    "reduce_sum": ("axes",),
}
PjitFunction = _jax.PjitFunction
Tracer = jax.core.Tracer
compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = jax.jit
eval_context = jax.core.eval_context
eval_trace = core.eval_trace
is_eager: Callable[[], bool] = core.trace_state_clean
unit_cotangent = lax._one_vjp
# The value is part of the key of each of JAX's caches, in all threads. JAX 0.10.0 has no public way to set it so.
set_cache_key: Callable[[object], None] = jax.make_user_context()._obj.set_global

_Array = _jax.ArrayImpl
_Named = jax.sharding.NamedSharding
_REGISTRY = tree_util.tracing_registry
_JAX = os.path.dirname(jax.__file__) + os.sep
_BODIES = {
    primitives.jit_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
    primitives.remat_p: "jaxpr",
}
# Each of these traces hands its ops on to a parent.
_NESTED = ad.LinearizeTrace, ad.JVPTrace, batching.BatchTrace, partial_eval.JaxprTrace, partial_eval.DynamicJaxprTrace
_DIFFERENTIATED = ad.LinearizeTracer, ad.JVPTracer
_CAN_LOG = "with_logs" in inspect.signature(jax.value_and_grad).parameters  # JAX 0.10 cannot.

require(api, VJP)
require(pjit, MAKE_JIT, TRACES_FOR_JIT)
require(eval_trace, "process_primitive", "process_shard_map")
require(Tracer, "to_concrete_value")
require(_Array, "aval", "_sharding", "committed")
require(batching.BatchTracer, "val", "batch_dim")
require_in_code(PRNGKeyArray.__init__, "_impl", "_base_array")
for _each in _NESTED:
    require_in_code(_each.__init__, "parent_trace")
for _each in _DIFFERENTIATED:
    require(_each, "primal")
if _CAN_LOG:
    require(api.VJP, "with_logs")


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


class Loop(NamedTuple):
    """A `scan` or a `while`. Its operands are those of its test, the fixed ones, the carried ones, and the scanned."""

    body: Any
    fixed: int
    carried: int
    length: int | None = None  # Only running a `while` tells its length.
    reverse: bool = False
    unroll: int = 1
    test: Any = None
    tested: int = 0

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Return what is the same at every iteration, what is carried, and what is scanned over."""
        given = list(operands[self.tested :])
        end = self.fixed + self.carried
        return given[: self.fixed], given[self.fixed : end], given[end:]

    @property
    def order(self) -> range:
        """The iterations of a `scan`, in the order in which it runs them."""
        return range(self.length or 0)[:: -1 if self.reverse else 1]


def loop_from(primitive: Any, params: Mapping[str, Any]) -> Loop:
    if primitive is primitives.while_p:
        body = params["body_jaxpr"]
        test, tested = params["cond_jaxpr"], params["cond_nconsts"]
        return Loop(body, params["body_nconsts"], len(body.out_avals), test=test, tested=tested)
    if "ft_in" in params:
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:  # JAX 0.10
        fixed, carried = params["num_consts"], params["num_carry"]
    return Loop(params["jaxpr"], fixed, carried, params["length"], params["reverse"], params["unroll"])


def loop_of(equation: Any) -> Loop | None:
    return loop_from(equation.primitive, equation.params) if equation.primitive in LOOPS else None


def _traced(params: dict[str, Any], argument_names: Sequence[str], out_tree: Any, constants: list[Any]) -> Traced:
    keys = "donated_invars", "in_shardings", "out_shardings", "compiler_options_kvs"
    options = JitOptions(*(tuple(params[key]) for key in keys))
    return Traced(params["name"], params["jaxpr"], options, argument_names, out_tree, constants)


def trace(jitted: Any, args: Any, kwargs: Any, may_trace: bool = True) -> tuple[Traced, list[Any]] | None:
    """Return the trace for these arguments, and their leaves. Without `may_trace`, one that is new gives None.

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
        if not may_trace:
            return None
        found = pjit._infer_params(jitted._fun, info, args, kwargs)[0]
        entry.pjit_params = _traced(found.params, found.arg_names, found.out_tree, found.consts)
    traced: Traced = entry.pjit_params
    return traced, traced.constants + leaves if traced.constants else leaves


def _kind_of(leaf: Any) -> object:
    if type(leaf) is PRNGKeyArray:
        return leaf._impl, leaf._base_array.aval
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
    return jitted._fun


def is_made_by_jit(jitted: Any) -> bool:
    """Return whether a function of JAX's C++ dispatcher is one that `jax.jit` has made, and has finished making."""
    return "_jit_info" in vars(jitted)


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


def is_array(item: object) -> bool:
    """Return whether it is an array with numbers, and neither a tracer nor a random key."""
    return type(item) is _Array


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


def wants_logs(frame: FrameType) -> bool:
    """Return whether that frame will call the backward pass's `with_logs`, which gives the gradients and the logs."""
    return _CAN_LOG and bool(frame.f_locals["with_logs"])


def begins_jaxpr(frame: FrameType) -> bool:
    return frame.f_code.co_name.startswith("trace_to_jaxpr") and is_in_jax(frame.f_code.co_filename)


def is_tracing() -> bool:
    """Return whether this thread is building a jaxpr, even if it is running a rule or eager code for that."""
    return not is_eager() or any(begins_jaxpr(frame) for frame, _ in traceback.walk_stack(sys._getframe()))


def is_pruning_for_program(frame: FrameType) -> bool:
    """Return whether the caller of a rule for dead code works for code outside JAX, which will see the outcome."""
    while frame.f_back and is_in_jax(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_name.startswith("dce_jaxpr")


def innermost_sink() -> Any:
    """Return the trace that ops end up in, beneath transformations such as `grad` and `vmap`."""
    found = core.trace_ctx.trace
    while isinstance(found, _NESTED) and not is_staging(found):
        found = found.parent_trace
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
    key = _BODIES.get(equation.primitive)
    return key and equation.params[key]


def inner_jaxprs(equation: Any) -> list[Any]:
    return list(jaxprs_in_params(equation.params))


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr that may be closed as an open one and its constants. From JAX 0.11 on the two are one class."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, ())


def is_recomputation(equation: Any) -> bool:
    """Return whether it is the part of the backward pass in which `jax.checkpoint` runs its forward pass again."""
    return equation.primitive is primitives.remat_p and bool(equation.params["differentiated"])


def is_recomputed(equation: Any) -> bool:
    return RECOMPUTED in scopes_of(equation)


def has_mutable_arguments(jaxpr: Any) -> bool:
    variables = [*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars]
    return bool(jaxpr.jaxpr.is_high) or not all(type(each.aval) is jax.core.ShapedArray for each in variables)


def bind(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """Apply the equation's primitive, under its own source line. It never donates an input."""
    params = equation.primitive.get_bind_params(equation.params)
    source = equation.source_info
    if equation.primitive is primitives.jit_p and any(params["donated_invars"]):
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
    while isinstance(found, _NESTED):
        if isinstance(found, ad.LinearizeTrace | ad.JVPTrace):
            return True
        found = found.parent_trace
    return False


def is_library_call(equation: Any) -> bool:
    """Return whether the equation calls a function of JAX's own, such as `jnp.where`."""
    body = body_of(equation)
    return bool(body) and is_in_jax(opened(body)[0].debug_info.func_filename or "")


def whole_value(tracer: Any) -> Any:
    """Return the array behind a tracer of eager transformations, with the axes of any `vmap` first."""
    if isinstance(tracer, batching.BatchTracer) and (whole := whole_value(tracer.val)) is not None:
        with eval_context():
            return jax.numpy.moveaxis(whole, tracer.batch_dim, 0) if tracer.batch_dim else whole
    if isinstance(tracer, _DIFFERENTIATED):
        return whole_value(tracer.primal)
    return None if isinstance(tracer, Tracer) else tracer


def as_given(operand: Any) -> Any:
    """Return the program's own NumPy array if it has the same numbers, since JAX wraps one anew for each op."""
    base = operand.base if isinstance(operand, np.ndarray) else None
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


def check_linen(linen: Any) -> None:
    """Raise AttributeError unless Linen's modules run their methods in the way that the adapter knows."""
    require(linen.Module, CALLS_LINEN_METHOD, "path", "is_initializing")
    require_in_code(linen.Module, "scope", "parent")
    found = list(inspect.signature(getattr(linen.Module, CALLS_LINEN_METHOD)).parameters)
    if found != ["self", "fun", "args", "kwargs"]:
        raise AttributeError(f"Module.{CALLS_LINEN_METHOD} takes {', '.join(found)}")


def check_nnx(nnx: Any) -> None:
    require(nnx, "iter_modules", "Pytree", "update", "state", "clone")


def check_optax(optax: Any) -> None:
    """Raise AttributeError unless an optimizer is a pair of functions, and each class has `update` as its own."""
    kinds = optax.GradientTransformation, optax.MultiSteps
    if kinds[0]._fields != ("init", "update") or not all("update" in vars(each) for each in kinds):
        raise AttributeError("the update of an optimizer")


def line_search_file(optax: Any) -> str:
    return str(inspect.unwrap(optax.scale_by_zoom_linesearch).__code__.co_filename)
