"""Trying out on one tiny function what the adapter assumes of JAX's traces, equations, frames and rules.

The function is only traced. That starts no backend, whose devices the program may yet have to choose.
"""

import sys
import traceback
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import jaxpr_as_fun
from jax.extend.source_info_util import extend_name_stack
from jax.interpreters import partial_eval

from ...schema.catalog import TensorInfo
from ..common.patches import Patches
from . import private
from .analysis.dataflow import Dataflow, has_taps
from .analysis.function import function_from
from .tracing import taps
from .tracing.backend import LayerScope
from .tracing.gradients import Gradients
from .tracing.tape import Tape

_LAYER = taps.TapSpec("tensor", TensorInfo("layer", "activation"))
_LENGTH = 3


@cache
def check_layout() -> None:
    """Raise ImportError if JAX is not as the adapter knows it."""
    patches = Patches()
    try:
        taps.listen(patches, nullcontext(), lambda: None)
        Gradients(nullcontext(), patches, lambda _, compute: compute(True))
        with private.eval_context(), jax.disable_jit(False), jax.no_tracing(False):
            _check_trace()
            _check_diverting()
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise ImportError(
            first_line if type(error) is ImportError else f"{type(error).__name__}: {first_line}"
        ) from error
    finally:
        patches.undo()


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise ImportError(what)


def _layer(x: Any) -> Any:
    with extend_name_stack(LayerScope("layer")):
        return lax.sin(taps.add_tap(_LAYER, lax.sin(x))[0])


def _loss(w: Any) -> Any:
    _expect(private.is_staging(private.innermost_sink()) and private.is_differentiating(), "the nesting of traces")
    return lax.reduce_sum(jax.vmap(jax.checkpoint(_layer))(w), (0,))


def _step(w: Any) -> Any:
    """Make an update, and use each primitive of `private.PARAMETERS`."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    _expect(any(map(private.begins_jaxpr, frames)), "the function that begins a jaxpr")
    _expect(any(each.f_code.co_name == private.TRACES_FOR_JIT for each in frames), private.TRACES_FOR_JIT)
    _expect(private.staging_trace_of(w) and private.concrete_value(w) is None, "the insides of a tracer")
    by_jvp, by_vjp = jax.custom_jvp(lax.neg), jax.custom_vjp(lax.neg)
    by_jvp.defjvp(lambda primals, tangents: (*primals, *tangents))
    by_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    v = by_vjp(by_jvp(jax.jit(private.with_own_lines(lambda x: lax.integer_pow(x, 3)))(w)))
    (v, _), _ = lax.scan(lambda carry, _: ((lax.add(*carry), lax.mul(w, carry[1])), None), (v, v), length=_LENGTH)
    is_low = lax.lt(*[lax.reduce_sum(w, (0,))] * 2)
    v = lax.while_loop(lambda _: is_low, partial(lax.add, w), v)
    return lax.sub(w, jax.grad(_loss)(w)), lax.cond(is_low, lax.neg, lax.abs, v)


def _check_trace() -> None:
    w = jax.ShapeDtypeStruct((2,), "float32")
    jitted = private.twin_of(jax.jit(_step, donate_argnums=0))
    found = private.trace(jitted, (w,), {})
    assert found
    traced = found[0]
    _expect(list(traced.argument_names) == ["w"] and traced.options.donated == (True,), "a trace's arguments")
    _expect(private.traced_of(jitted.trace(w)).jaxpr is traced.jaxpr, "the cache of traces")
    _expect(not private.has_mutable_arguments(traced.jaxpr), "the types of a trace's arguments")
    jaxpr = private.opened(traced.jaxpr)[0]
    equations = {each.primitive.name: each for each in jaxpr.eqns}
    flow = function_from(traced, is_users=False).flow
    equations |= {each.equation.primitive.name: each.equation for each in flow.operations}
    for name, parameters in private.PARAMETERS.items():
        _expect(name in equations, f"the primitive {name}")
        for each in parameters:
            _expect(each in equations[name].params, f"the parameter {each} of {name}")
    scan, loop = private.loop_of(equations["scan"]), private.loop_of(equations["while"])
    _expect(scan and (scan.fixed, scan.carried, scan.length) == (1, 2, _LENGTH), "the operands of scan")
    _expect(loop and (loop.tested, loop.fixed, loop.carried) == (1, 1, 1), "the operands of while")
    _expect(not private.is_library_call(equations["jit"]) and private.frames_of(equations["jit"]), "source lines")
    _check_taps(flow)
    _expect(not has_taps(partial_eval.dce_jaxpr(jaxpr, [False, True])[0]), "the removal of dead code")
    _check_tape(equations["integer_pow"], w)


def _check_taps(flow: Dataflow) -> None:
    _expect(len(flow.passes()) == 1, "the way in which jax.grad calls vjp")
    _expect(any(each.spec.source is _LAYER for each in flow.taps), "the transposing of a primitive")
    _expect(any(node.layer == "layer" for each in flow.operations for node in each.outputs), "the scopes of an op")
    equations = [equation for each in flow.operations for equation in (*each.enclosing, each.equation)]
    scopes = {scope for each in equations for scope in private.scopes_of(each)}
    _expect({private.DERIVATIVE, private.RECOMPUTED} <= scopes, "the scopes of a derivative")


def _check_tape(equation: Any, w: Any) -> None:
    """Write an op down on a tape, and run that tape's jaxpr."""
    tape = Tape([], nullcontext())

    def run(x: Any) -> Any:
        (y,) = private.bind(equation, [x])
        tape.note(equation.primitive, [x], equation.params, y)
        return jaxpr_as_fun(tape.jaxpr([y]))(x)

    jax.eval_shape(run, w)


def _check_diverting() -> None:
    jitted = jax.jit(lambda: None)
    _expect(
        isinstance(jitted, private.PjitFunction) and private.is_made_by_jit(jitted), "the class of jitted functions"
    )
    private.divert(jitted, lambda: "diverted")
    _expect(jitted() == "diverted", "the dispatch of jitted functions")
