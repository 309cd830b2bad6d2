"""A program is one trace of a function, with all that is known about it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.extend.core

from ....agent.contract import MarkedLines
from .. import private
from ..paths import parsed
from ..tracing.taps import Point
from ..values import device_of, is_inexact
from .bookkeeping import books_of
from .dataflow import CONVERSIONS, Dataflow, Site, ancestors, has_taps
from .habits import Habits
from .layout import Known, Layout, Slot
from .listing import Listing, shown_sites
from .names import Prefixer, Signature


class Compilation(NamedTuple):
    """This is what the user asked of `jax.jit`, for the flattened arguments and results."""

    donated: Sequence[bool] = ()
    in_shardings: Any = private.UNSPECIFIED
    out_shardings: Any = private.UNSPECIFIED
    options: Mapping[str, Any] | None = None


class Program:
    """A function without taps is read only once it has been given a model's weights or gradients."""

    def __init__(self, name: str, jaxpr: Any, signature: Signature, compilation: Compilation | None) -> None:
        """Eager code has no `compilation`."""
        self.name, self.jaxpr, self.signature, self.compilation = name, jaxpr, signature, compilation
        self.has_taps = has_taps(jaxpr)
        self.sorted_for: Known | None = None
        # The modules that run it keep the rest.
        self.has_run, self.is_in_reach = False, True
        self.model: Any = None
        self.wait_seconds = 0.0  # Its latest check took so long to be ready.
        self.steps = 1  # A loop holds so many.
        self.jit_params: object = None  # JAX gives this very object for each call of the same jitted function.
        self.variants: dict[Any, Any] = {}
        self.bodies: dict[int, Program] = {}
        self.marked_lines: tuple[MarkedLines, list[Site]] = frozenset(), []

    def sort(self, known: Known, prefixer: Prefixer) -> None:
        """It is called again for a bystander, if a later call says more about its arguments."""
        self.layout = Layout(self.flow, self.signature, known, prefixer)
        self.role, self.sorted_for = self.layout.role, known
        self.books = books_of(self.flow, self.layout)
        self.sites = shown_sites(self.flow, self.layout)
        self.listing = Listing(self.flow, self.layout, [] if self.role == "loop" else self.sites, device_of(None))
        self.roles = {each.point.role for each in self.sites}
        self.passes = sum(each.weights.repeats for each in self.layout.passes)
        slots = [each for each in self.layout.state if each.kind == "weight"]
        self.new_weights = [each for each in slots if each.result is not None and self.role in ("step", "update")]
        self.checked_points = frozenset(each.point for each in self.sites if _is_checked(each.point))
        self.scalars = self._scalars()
        self.is_checked = bool(self.checked_points or self.scalars or self.new_weights)
        self.variants.clear()

    @property
    def is_sorted(self) -> bool:
        return self.sorted_for is not None

    @cached_property
    def compiled(self) -> Any:
        """A loop's body has no jitted function of the program's own."""
        return jax.jit(lambda *arguments: jax.extend.core.jaxpr_as_fun(self.jaxpr)(*arguments))

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self.jaxpr)

    @cached_property
    def habits(self) -> Habits:
        return Habits(self.flow, self.layout, self.listing)

    def _scalars(self) -> list[int]:
        """These results of an evaluation are its losses and metrics, unless it names its loss."""
        is_named = any(each.point.info.kind == "loss" for each in self.sites)
        results = enumerate(self.jaxpr.out_avals if self.role == "evaluation" and not is_named else ())
        carried = set(self.layout.pairs.values())
        return [at for at, each in results if not each.shape and is_inexact(each.dtype) and at not in carried]

    @cached_property
    def has_own_norm(self) -> bool:
        """The norm of a sum of gradients, over micro-batches or examples, is not known from the norms of its parts."""
        passes = self.layout.passes
        names = [name for each in passes for name in self.layout.weight_names[each.gradients.point]]
        return len(set(names)) == len(names) and all(
            each.weights.repeats == 1 and not each.loss.nodes[0].aval.shape for each in passes
        )

    @cached_property
    def connected(self) -> list[bool]:
        """JAX gives zeros for the gradient of a weight that is cut off from the loss. Those come from no argument."""
        computed = self.flow.descendants(self.flow.inputs)
        return [node in computed for each in self.layout.passes for node in each.gradients.nodes]

    @cached_property
    def gradient_results(self) -> list[int]:
        """These results carry gradients on to an update that is made elsewhere."""
        if self.role in ("step", "update"):
            return []
        flow, state = self.flow, set(self.layout.pairs.values())
        learnt = flow.descendants([node for each in self.layout.passes for node in each.gradients.nodes] or flow.inputs)
        results = ((at, node) for at, node in enumerate(flow.outputs) if node in learnt and at not in state)
        return [at for at, node in results if is_inexact(node.aval.dtype)]

    @cached_property
    def batch(self) -> list[Slot]:
        """An argument that is only ever indexed is a whole data set, from which the function picks its own batch."""
        readers: dict[int | None, set[bool]] = defaultdict(set)
        for step in (each for each in self.flow.steps if each.outputs and each.outputs[0].op not in CONVERSIONS):
            for number, node in enumerate(step.outputs[0].parents):
                readers[node.source().place].add(not number and step.outputs[0].op in ("gather", "dynamic_slice"))
        return [each for each in self.layout.data if readers[each.place] != {True}]

    @cached_property
    def can_run_silently(self) -> bool:
        """A variant leaves out a print, but not a callback whose result is used, or one in a branch or a `while`."""
        steps = (each for each in self.flow.steps if each.equation.effects)
        return not any(
            each.outputs or {"while", "cond"} & {outer.primitive.name for outer in each.enclosing} for each in steps
        )

    @cached_property
    def forward(self) -> set[int]:
        """These are the ids of the equations that lead to a loss."""
        gradients = {node for each in self.layout.passes for node in each.gradients.nodes}
        losses = (each.loss.nodes[0] for each in self.layout.passes)
        return {id(node.equation) for node in ancestors(losses, lambda node: node not in gradients)}


def compilation_of(params: Mapping[str, Any]) -> Compilation:
    options = dict(params["compiler_options_kvs"]) or None
    return Compilation(params["donated_invars"], params["in_shardings"], list(params["out_shardings"]), options)


def program_of(traced: private.Traced, is_users: bool) -> Program:
    arguments = [*[()] * len(traced.constants), *map(parsed, traced.argument_names)]
    results = [parsed(each)[1:] for each in traced.jaxpr.jaxpr.debug_info.result_paths]
    signature = Signature(arguments, results, is_users)
    return Program(traced.params["name"], traced.jaxpr, signature, compilation_of(traced.params))


def _is_checked(point: Point) -> bool:
    return point.role == "gradients" or point.info.kind == "loss"
