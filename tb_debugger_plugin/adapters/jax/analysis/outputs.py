"""Where a call that trains nothing is looked at: its models' outputs, and what it decides or returns of them."""

import numpy as np

from ..tracing.taps import TapSpec
from ..values import is_inexact
from .dataflow import PRODUCTS, Dataflow, Node, Tap

CHOICE = TapSpec("operands")  # A NaN here makes the result meaningless, wherever it has come from.
_COMPARISON = TapSpec("operands")
_DECISIONS = dict.fromkeys(["argmax", "argmin", "top_k"], CHOICE) | dict.fromkeys(["lt", "le", "gt", "ge"], _COMPARISON)
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "scatter-add")


class Outputs:
    """Those places in one jaxpr. Where no library marks a model, the products with its weights lead to its output."""

    def __init__(self, flow: Dataflow) -> None:
        marks = [each for each in flow.taps if each.spec.role == "output" and each.is_reachable]
        products = (node for each in flow.operations for node in each.outputs if node.op in PRODUCTS)
        # Under `vmap`, a mark may be given a transposed copy.
        marked = (node.parents[0] if node.op == "transpose" else node for each in marks for node in each.nodes)
        starts = list(marked) or list(products)
        following = flow.descendants(starts)
        direct = flow.descendants(starts, _keeps_output)
        self.model = marks[0].spec.names[0] if marks else ""
        self.probes = marks
        for equation, outputs, enclosing in flow.operations:
            spec = _DECISIONS.get(equation.primitive.name)
            if spec and not following.isdisjoint(outputs) and is_inexact(equation.invars[0].aval.dtype):
                is_direct = not direct.isdisjoint(outputs[0].parents)
                tap = Tap(spec if is_direct else _COMPARISON, outputs[0].parents, equation, enclosing)
                self.probes += [tap] if tap.is_reachable else []
        results = [(at, node) for at, node in enumerate(flow.outputs) if is_inexact(node.aval.dtype)]
        self.ends = [at for at, node in results if node in following]
        self.results = [at for at, node in results if node in direct and node.aval.shape]  # These are outputs too.
        first = marks[0].nodes[0] if marks else flow.outputs[0] if flow.outputs else None
        self.rows = first.aval.shape[:1] if first else ()  # The batch most likely has so many.

    def __bool__(self) -> bool:
        return bool(self.probes or self.results)


def _keeps_output(node: Node) -> bool:
    """Return whether it is still an output. A statistic may be NaN for an empty class, and a filler is meant."""
    is_filled = node.op == "select_n" and any(map(_is_filler, node.parents))
    return is_inexact(node.aval.dtype) and node.op not in _REDUCTIONS and not is_filled


def _is_filler(node: Node) -> bool:
    source = node.source()
    if source.op == "broadcast_in_dim":
        return _is_filler(source.parents[0])
    return source.literal is not None and not np.all(np.real(source.literal) < np.inf)
