"""One trace of a function, with all that has been read from its jaxpr."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from .. import private
from ..paths import Signature, named, numbered, parsed
from ..values import is_inexact
from .dataflow import CONVERSIONS, Dataflow, Tap, ancestors, has_taps
from .descriptions import Descriptions, shown_taps
from .health import HealthAnalysis
from .optimizer_scalars import optimizer_scalars
from .outputs import Outputs
from .roles import WEIGHTS, ArgumentRoles, Hints, Prefixer, Role, Slot

_Key = TypeVar("_Key", bound=Hashable)
_Made = TypeVar("_Made")

_MOST_MEMOIZED = 10
_LARGEST_RUNNING = 1 << 16  # A larger buffer is left to the audit, since this look is taken at every step.
_OUT_OF_REACH = "A gradient is computed inside shard_map or the like, where the debugger cannot check it."
_IN_PLACE = "A function that trains is given arrays that it changes in place, so it cannot be run again or checked."
_SEVERAL_PROCESSES = "JAX runs in several processes here, which the debugger does not support: nothing is checked."


class TracedFunction:
    """A closed jaxpr and its analysis. One with no sign of a model is analyzed only once it is given one's arrays."""

    def __init__(self, name: str, jaxpr: Any, signature: Signature, jit_options: private.JitOptions | None) -> None:
        self.name = name
        self.jaxpr = jaxpr
        self.jit_options = jit_options  # Eager code has none.
        self.closure = private.opened(jaxpr)[1] if signature.is_users else ()  # It has closed over these arrays.
        takes_weights = signature.is_users and any(WEIGHTS.fullmatch(named(each)) for each in signature.arguments)
        self.is_of_interest = takes_weights or has_taps(jaxpr) or bool(self.closure)
        self.hints: Hints | None = None  # It was last classified with these.
        self.role: Role = "other"
        self.taps: list[Tap] = []
        self.is_followed = False  # Its calls are reported to the agent.
        self.is_checked = False  # Its calls have something to check.
        self.outputs: Outputs | None = None  # An evaluation has these.
        self.pulled: list[Tap] = []
        self.may_update = False  # It passes for an evaluation, and has not been called while gradients waited.
        self.is_suspect = False  # It may train in a way that is not seen.
        self.model: Any = None  # The `Model` that it trains or updates.
        self._signature = signature
        self._bodies: dict[int, TracedFunction] = {}
        self._memoized: dict[Hashable, Any] = {}

    def classify(self, hints: Hints, prefixer: Prefixer) -> None:
        """Work out what it and its arguments are. The attributes that are first set here exist only from then on."""
        self.hints = hints
        self.roles = roles = ArgumentRoles(self.flow, self._signature, hints, prefixer)
        self.role = roles.role
        self.optimizer = optimizer_scalars(self.flow, roles)
        self.taps = shown_taps(self.flow, roles)
        self.tap_roles = {each.spec.role for each in self.taps}
        self.descriptions = Descriptions(self.flow, roles, [] if self.role == "loop" else self.taps)
        self.passes = sum(each.weights.repeats for each in roles.passes)
        updated = (each for each in roles.state if each.kind == "weight" and self.role in ("step", "update"))
        self.new_weights = {each.result: each.name for each in updated if each.result is not None}
        specs = (each.spec for each in self.taps)
        self.checked_specs = frozenset(each for each in specs if each.role == "gradients" or each.info.kind == "loss")
        self.metrics = self._metrics()
        self.outputs = (Outputs(self.flow) or None) if self.role == "evaluation" else None
        self.pulled = [each for each in self.flow.taps if each.spec.role == "pulled"]
        self.is_suspect = bool(self.pulled or roles.moved)
        self.may_update = self.role == "evaluation" and not (self.taps or hints.awaits_update) and bool(roles.pairs)
        self.gap = self._gap()
        self.is_followed = not self.gap and (self.role != "other" or bool(self.taps))
        is_one_call = self.is_followed and self.role != "loop"
        self.is_checked = is_one_call and bool(self.checked_specs or self.metrics or self.new_weights or self.outputs)
        self._memoized.clear()

    def set_model(self, model: Any) -> None:
        self.model = model

    def memoized(self, make: Callable[["TracedFunction", _Key], _Made], key: _Key) -> _Made:
        """Return `make(self, key)`, such as a variant. The latest few are kept for as long as the function is."""
        made: _Made | None = self._memoized.get((make, key))  # An early start reads this without the runner's lock.
        if made is None:
            if len(self._memoized) == _MOST_MEMOIZED:
                del self._memoized[next(iter(self._memoized))]
            made = self._memoized[make, key] = make(self, key)
        return made

    def body(self, equation: Any, jaxpr: Any) -> "TracedFunction":
        """Return a loop's body or a branch. A carry has one path as an argument and as a result, so it is state."""
        if id(jaxpr) not in self._bodies:
            loop = private.loop_of(equation)
            fixed, carried = (loop.fixed, loop.carried) if loop else (0, 0)
            carry = [("carry", str(place)) for place in range(carried)]
            given = numbered("argument", len(jaxpr.in_avals))
            results = numbered("result", len(jaxpr.out_avals) - carried)
            signature = Signature([*given[:fixed], *carry, *given[fixed + carried :]], [*carry, *results])
            self._bodies[id(jaxpr)] = TracedFunction(self.name, jaxpr, signature, private.JitOptions())
        return self._bodies[id(jaxpr)]

    @cached_property
    def first_body(self) -> tuple["TracedFunction", int]:
        """The outermost loop's body that has the first step in it, and how often it runs."""
        tap = self.roles.looped[0]
        equation = next(each for each in tap.enclosing if not private.body_of(each))
        loop = private.loop_of(equation)
        jaxpr = loop.body if loop else next(each for each in equation.params["branches"] if Dataflow(each).passes())
        return self.body(equation, jaxpr), 1 if loop is None or loop.length is None else loop.length

    @property
    def steps(self) -> int:
        """How many steps a call makes, or how many batches it evaluates."""
        return self.first_body[0].steps * self.first_body[1] if self.role == "loop" else 1

    @cached_property
    def jitted(self) -> Any:
        """The function jitted anew, for a loop's body, which the program has not jitted by itself."""
        return jax.jit(lambda *arguments: jaxpr_as_fun(self.jaxpr)(*arguments))

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self.jaxpr)

    @cached_property
    def health(self) -> HealthAnalysis:
        return HealthAnalysis(self.flow, self.roles, self.descriptions)

    def _gap(self) -> str:
        """Return why its calls cannot be checked, if they cannot."""
        if jax.process_count() > 1:
            return _SEVERAL_PROCESSES
        if private.has_mutable_arguments(self.jaxpr):
            return _IN_PLACE
        return "" if all(each.weights.is_reachable for each in self.roles.passes) else _OUT_OF_REACH

    def _metrics(self) -> list[int]:
        """Return the places of an evaluation's scalar results, which stand for its loss unless it names one."""
        is_named = any(each.spec.info.kind == "loss" and not each.inside("while", "cond") for each in self.taps)
        results = enumerate(self.jaxpr.out_avals if self.role == "evaluation" and not is_named else ())
        carried = set(self.roles.pairs.values())
        return [at for at, each in results if not each.shape and is_inexact(each.dtype) and at not in carried]

    @cached_property
    def has_own_norm(self) -> bool:
        """Whether the gradients' norm is known. For a sum over micro-batches or examples, it is not."""
        passes = self.roles.passes
        names = [name for each in passes for name in self.roles.weight_names[each.gradients.spec]]
        return len(set(names)) == len(names) and all(
            each.weights.repeats == 1 and not each.loss.nodes[0].aval.shape for each in passes
        )

    @cached_property
    def connected(self) -> list[bool]:
        """Whether each gradient's weight reaches the loss. If not, JAX gives zeros, which come from no argument."""
        computed = self.flow.descendants(self.flow.inputs)
        return [node in computed for each in self.roles.passes for node in each.gradients.nodes]

    @cached_property
    def running_buffers(self) -> list[tuple[Slot, int]]:
        """The small buffers that its passes change, such as running means, each with the place of its next value."""
        flow = self.flow
        buffers = (each for each in self.roles.state if each.kind == "buffer" and "metric" not in each.name)
        return [
            (slot, slot.result)
            for slot in (buffers if self.passes else ())
            if slot.result is not None and (new := flow.outputs[slot.result]).source() is not flow.inputs[slot.place]
            if is_inexact(new.aval.dtype) and new.aval.size <= _LARGEST_RUNNING
        ]

    def gradient_results(self) -> list[int]:
        """Return the places of the results that carry gradients on to an update that is made elsewhere."""
        if self.role in ("step", "update"):
            return []
        flow = self.flow
        learnt = flow.descendants([node for each in self.roles.passes for node in each.gradients.nodes] or flow.inputs)
        state = set(self.roles.pairs.values())
        results = ((at, node) for at, node in enumerate(flow.outputs) if node in learnt and at not in state)
        return [at for at, node in results if is_inexact(node.aval.dtype)]

    @cached_property
    def batch(self) -> list[Slot]:
        """The data, less any that is only ever indexed: that is a data set, from which the function picks its batch."""
        readers: dict[int | None, set[bool]] = defaultdict(set)
        for result in (each.outputs[0] for each in self.flow.operations if each.outputs):
            for number, node in enumerate(result.parents if result.op not in CONVERSIONS else ()):
                readers[node.source().place].add(not number and result.op in ("gather", "dynamic_slice"))
        return [
            each for each in self.roles.data if readers[each.place] != {True} and each.place not in self.roles.given
        ]

    @property
    def weight_places(self) -> set[int]:
        """The places of the arguments that are known for a model's, trained or not."""
        return {each.place for each in self.roles.state if each.kind == "weight"} | self.roles.given

    @cached_property
    def scalars(self) -> list[int]:
        """The places of the arguments that have no axes, such as flags and rates."""
        return [place for place, each in enumerate(self.jaxpr.in_avals) if not each.shape]

    @cached_property
    def can_skip_effects(self) -> bool:
        """Whether a variant can leave out all effects. It keeps one whose result is used, or in `cond` or `while`."""
        effects = (each for each in self.flow.operations if each.equation.effects)
        return not any(
            each.outputs or {"while", "cond"} & {outer.primitive.name for outer in each.enclosing} for each in effects
        )

    @cached_property
    def forward(self) -> set[int]:
        """The ids of the equations that lead to a loss, or to a running buffer."""
        gradients = {node for each in self.roles.passes for node in each.gradients.nodes}
        ends = [each.loss.nodes[0] for each in self.roles.passes]
        ends += [self.flow.outputs[at] for _, at in self.running_buffers]
        return {id(node.equation) for node in ancestors(ends, lambda node: node not in gradients)}


def function_from(traced: private.Traced, is_users: bool) -> TracedFunction:
    arguments = [*[()] * len(traced.constants), *map(parsed, traced.argument_names)]
    results = [parsed(each)[1:] for each in traced.jaxpr.jaxpr.debug_info.result_paths]
    return TracedFunction(traced.name, traced.jaxpr, Signature(arguments, results, is_users), traced.options)
