"""A tap marks tensors in a jaxpr. It compiles to nothing, so the program's own function is as fast as ever."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import jax.numpy as jnp

from ....agent.contract import Derive
from ....schema.catalog import Kind, Line, TensorInfo
from .. import private

Role = Literal[
    "tensor",  # This is a model's input, or a layer's output.
    "tangent",  # This is what differentiating a tap leaves, until the backward pass transposes it.
    "gradient",  # This is of a layer's output.
    "shown",  # This can be looked at but not edited: labels, a watched tensor, or the loss of an evaluation.
    "derived",  # These are the tensors that a layer's input or its attention weights are read from.
    "weights",  # A differentiation begins with these. It has one `loss` and one `gradients`.
    "loss",
    "gradients",
    "names",  # These arguments have better names than their paths give.
    "breakpoint",
    "step",
    "activation",  # No tap has this role or the next. They mark the result of an equation.
    "line",
]
# The program goes on with the outputs of these taps. The others have none.
_PASSING = ("tensor", "tangent", "gradient", "loss", "gradients")
# A gradient that is differentiated in its turn is part of a forward pass, such as a gradient penalty's.
_OF_DIFFERENTIATION = ("gradient", "weights", "loss", "gradients")
_WANTED_IF_UNUSED = ("shown", "derived", "weights", "loss", "breakpoint", "step")


@dataclass(frozen=True, eq=False)
class Point:
    """This says what a tap's tensors are. It holds nothing of the program or of the agent, so it outlives both."""

    role: Role
    info: TensorInfo = field(default_factory=lambda: TensorInfo("", "point"))
    stack: tuple[Line, ...] = ()
    names: tuple[str, ...] = ()  # A tap of several tensors has a name for each.
    source: "Point | None" = None  # This is a gradient's tensor, or a differentiation's `weights`.
    derive: Derive | None = None
    kinds: tuple[Kind | None, ...] = ()  # A framework on top of JAX knows what each named argument is.
    period: int = 0  # The named counter ends an update whenever it is a multiple of this.

    @cached_property
    def backward(self) -> tuple["Point", "Point"]:
        info = self.info.of_gradient()
        return Point("tangent", source=self), Point("gradient", info, self.stack, source=self)

    @property
    def is_a_request(self) -> bool:
        """The program has made it by calling `tbdbg`."""
        return self.role in ("breakpoint", "step") or self.info.kind == "watch"

    def __repr__(self) -> str:
        return self.info.name or self.role


class Sight(threading.local):
    """It tells a gradient that is computed under the adapter's eyes from one that is not."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


sight = Sight()
on_unseen: list[Callable[[], None]] = []  # These are called when a gradient is run or compiled out of sight.
tap_p = private.core.Primitive("tbdbg_tap")
tap_p.multiple_results = True


def tap(point: Point, *tensors: Any) -> list[Any]:
    return list(tap_p.bind(*tensors, point=point))


def passed_on(point: Point, tensors: Sequence[Any]) -> list[Any]:
    return list(tensors) if point.role in _PASSING else []


def _run(*tensors: Any, point: Point) -> list[Any]:
    if point.role == "gradients" and not sight.depth:
        for tell in on_unseen:
            tell()
    return passed_on(point, tensors)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, point: Point) -> tuple[list[Any], list[Any]]:
    if point.role in _OF_DIFFERENTIATION:
        return passed_on(point, primals), passed_on(point, tangents)
    outputs = tap(point, *primals)
    has_gradient = point.role == "tensor" and point.info.kind == "activation"
    return outputs, tap(point.backward[0], *tangents) if has_gradient else passed_on(point, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, point: Point) -> list[Any]:
    """Only `jax.linear_transpose` meets any but a tangent's tap here."""
    if point.source is None or point.role != "tangent" or type(cotangents[0]) is private.ad.Zero:
        return list(cotangents) or [None] * len(operands)
    return tap(point.source.backward[1], *cotangents)


def _batch(tensors: Sequence[Any], axes: Sequence[int | None], *, point: Point) -> tuple[list[Any], list[Any]]:
    """A tensor is shown with the mapped axis first."""
    moved = [jnp.moveaxis(each, axis, 0) if axis else each for each, axis in zip(tensors, axes, strict=True)]
    return tap(point, *moved), passed_on(point, [axis and 0 for axis in axes])


def _prune(is_used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    stays = any(is_used) or equation.params["point"].role in _WANTED_IF_UNUSED
    return [stays] * len(equation.invars), equation if stays else None


def _split_for_remat(saveable: Any, unknown: list[bool], ready: list[bool], equation: Any) -> tuple[Any, ...]:
    """A tap is never worth a residual. One without outputs is not run again, since that would keep its inputs."""
    outputs = len(equation.outvars)
    if not outputs:
        return None if any(unknown) else equation, None, [], [], []
    needed = [
        each for each, has in zip(equation.invars, ready, strict=True) if type(each) is private.core.Var and not has
    ]
    return None if any(unknown) else equation, equation, [any(unknown)] * outputs, [True] * outputs, needed


tap_p.def_impl(_run)
tap_p.def_abstract_eval(lambda *types, point: passed_on(point, types))
private.mlir.register_lowering(tap_p, lambda _, *operands, point: _run(*operands, point=point), cacheable=False)
private.ad.primitive_jvps[tap_p] = _differentiate
private.ad.primitive_transposes[tap_p] = _transpose
private.batching.primitive_batchers[tap_p] = _batch
private.partial_eval.dce_rules[tap_p] = _prune
private.partial_eval.partial_eval_jaxpr_custom_rules[tap_p] = _split_for_remat
