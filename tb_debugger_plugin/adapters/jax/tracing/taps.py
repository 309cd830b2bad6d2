"""The tap, a primitive that marks tensors in a jaxpr. It compiles to nothing, so the function is as fast as ever."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Primitive, Var
from jax.interpreters import ad, batching, mlir, partial_eval

from ....agent.contract import Derive
from ....schema.catalog import Kind, Line, TensorInfo
from ...common.patches import Patches
from .. import private

Role = Literal[
    "tensor",  # A model's input, or a layer's output.
    "tangent",  # What differentiating a tap leaves, until the backward pass transposes it.
    "gradient",  # Of a layer's output.
    "shown",  # To be looked at but not edited: labels, a watched tensor, or the loss of an evaluation.
    "derived",  # The tensors that a layer's input or its attention weights are read from.
    "weights",  # A differentiation begins with these. It has one `loss` and one `gradients`.
    "loss",
    "gradients",
    "names",  # These arguments have better names than their paths give.
    "output",  # Of a whole model that is called without a gradient.
    "pulled",  # `jax.vjp` or the like differentiates these.
    "breakpoint",
    "step",
    "activation",  # No tap has this role or the next. They mark the result of an equation.
    "line",
    "operands",  # Nor has any this one, which marks an equation's inputs.
]
# The program goes on with the outputs of these taps. The others have none.
_PASSING = ("tensor", "tangent", "gradient", "loss", "gradients")
# A gradient that is differentiated in its turn is part of a forward pass, such as a gradient penalty's.
_OF_DIFFERENTIATION = ("gradient", "weights", "loss", "gradients", "output", "pulled")
_WANTED_IF_UNUSED = ("shown", "derived", "weights", "loss", "output", "breakpoint", "step")


@dataclass(frozen=True, eq=False)
class TapSpec:
    """What a tap's tensors are. It holds nothing of the program or of the agent, so it outlives both."""

    role: Role
    info: TensorInfo = field(default_factory=lambda: TensorInfo("", "point"))
    stack: tuple[Line, ...] = ()
    names: tuple[str, ...] = ()  # A tap of several tensors has a name for each.
    source: "TapSpec | None" = None  # A gradient's tensor, or a differentiation's `weights`.
    derive: Derive | None = None
    kinds: tuple[Kind | None, ...] = ()  # A framework on top of JAX knows what each named argument is.
    period: int = 0  # The named counter ends an update whenever it is a multiple of this.

    @cached_property
    def backward(self) -> tuple["TapSpec", "TapSpec"]:
        info = self.info.of_gradient()
        return TapSpec("tangent", source=self), TapSpec("gradient", info, self.stack, source=self)

    @property
    def is_a_request(self) -> bool:
        """Whether the program has made it by calling `tbdbg`."""
        return self.role in ("breakpoint", "step") or self.info.kind == "watch"

    def __repr__(self) -> str:
        return self.info.name or self.role


class Handling(threading.local):
    """How many calls the adapter is handling on this thread. A gradient that runs outside all of them is unseen."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class _Listener(NamedTuple):
    boundary: AbstractContextManager[Any]
    on_unseen: Callable[[], None]


class _Tap(Primitive):  # type: ignore[misc]
    """A primitive that leaves itself out once nobody listens, as it does where one of its own rules has failed."""

    multiple_results = True

    def bind(self, *tensors: Any, spec: TapSpec) -> list[Any]:
        for listener in _LISTENERS[-1:]:
            with listener.boundary:
                return list(super().bind(*tensors, spec=spec))
        return passed_on(spec, tensors)


_LISTENERS: list[_Listener] = []  # It has one while the debugger is attached.
handling = Handling()
tap_p = _Tap("tbdbg_tap")


def listen(patches: Patches, boundary: AbstractContextManager[Any], on_unseen: Callable[[], None]) -> None:
    """Have taps go into traces until the patches are undone. `on_unseen` is told of a gradient that runs unseen."""
    _LISTENERS.append(_Listener(boundary, on_unseen))
    patches.on_undo(_LISTENERS.pop)


def add_tap(spec: TapSpec, *tensors: Any) -> list[Any]:
    return tap_p.bind(*tensors, spec=spec)


def passed_on(spec: TapSpec, tensors: Sequence[Any]) -> list[Any]:
    return list(tensors) if spec.role in _PASSING else []


def _run(*tensors: Any, spec: TapSpec) -> list[Any]:
    if spec.role == "gradients" and not handling.depth:
        for listener in _LISTENERS[-1:]:
            with listener.boundary:
                listener.on_unseen()
    return passed_on(spec, tensors)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, spec: TapSpec) -> tuple[list[Any], list[Any]]:
    if spec.role in _OF_DIFFERENTIATION:
        return passed_on(spec, primals), passed_on(spec, tangents)
    outputs = add_tap(spec, *primals)
    has_gradient = spec.role == "tensor" and spec.info.kind == "activation"
    return outputs, add_tap(spec.backward[0], *tangents) if has_gradient else passed_on(spec, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, spec: TapSpec) -> list[Any]:
    """Turn a tangent's tap into a gradient's. Only `jax.linear_transpose` meets any other tap here."""
    if spec.source is None or spec.role != "tangent" or type(cotangents[0]) is ad.Zero:
        return list(cotangents) or [None] * len(operands)
    return add_tap(spec.source.backward[1], *cotangents)


def _batch(tensors: Sequence[Any], axes: Sequence[int | None], *, spec: TapSpec) -> tuple[list[Any], list[Any]]:
    """Tap the tensors with the mapped axis first, which is how they are shown."""
    moved = [jnp.moveaxis(each, axis, 0) if axis else each for each, axis in zip(tensors, axes, strict=True)]
    return add_tap(spec, *moved), passed_on(spec, [axis and 0 for axis in axes])


def _prune(is_used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Keep a tap that has something to show, unless that would mislead: Flax asks so which inputs a `scan` needs."""
    equation = rest[-1]  # JAX 0.12 has the live inputs ahead of it.
    is_wanted = equation.params["spec"].role in _WANTED_IF_UNUSED
    stays = any(is_used) or (is_wanted and not private.is_pruning_for_program(sys._getframe(1)))
    return [stays] * len(equation.invars), equation if stays else None


def _split_for_remat(saveable: Any, unknown: list[bool], ready: list[bool], equation: Any) -> tuple[Any, ...]:
    """Keep no residual for a tap. One without outputs is not run again, since that would keep its inputs."""
    outputs = len(equation.outvars)
    if not outputs:
        return None if any(unknown) else equation, None, [], [], []
    needed = [each for each, has in zip(equation.invars, ready, strict=True) if type(each) is Var and not has]
    return None if any(unknown) else equation, equation, [any(unknown)] * outputs, [True] * outputs, needed


tap_p.def_impl(_run)
tap_p.def_abstract_eval(lambda *types, spec: passed_on(spec, types))
mlir.register_lowering(tap_p, lambda _, *operands, spec: _run(*operands, spec=spec), cacheable=False)
ad.primitive_jvps[tap_p] = _differentiate
ad.primitive_transposes[tap_p] = _transpose
batching.primitive_batchers[tap_p] = _batch
partial_eval.dce_rules[tap_p] = _prune
partial_eval.partial_eval_jaxpr_custom_rules[tap_p] = _split_for_remat
