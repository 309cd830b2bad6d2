"""Reading a framework's graph of ops for Health: whose activation an op is, and what a loss is given."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

_MOST_OPS = 32
_REARRANGING = r"(Unsafe)?View|Reshape(Alias)?|(Uns|S)queeze|ExpandDims|Transpose|Permute|Clone|ToCopy|Cast|Identity"
_ONLY_REARRANGES = re.compile(_REARRANGING)
# After any of these, a unit is still the same unit of the layer before. Dropout is made of the last few.
_KEEPS_UNITS = re.compile(
    rf"{_REARRANGING}|.*Pool.*|Upsample.*|.*Pad.*|AsStrided|.*CopySlices|Add(V2)?|.*Dropout|Mul|(Real)?Div|SelectV2"
)


class OpGraph(NamedTuple):
    """A framework's graph of ops. A node is whatever stands there for one op's output."""

    type_of: Callable[[Any], str]
    inputs_of: Callable[[Any], Iterable[Any]]
    layers_of: Callable[[Any], Iterable[str]]  # These layers have returned it, innermost first.

    def layers_behind(self, activation: Any) -> list[str]:
        """Return the layers that have returned the activation or that led to its input, nearest first."""
        nodes = [activation]
        for node in itertools.islice(nodes, _MOST_OPS):
            if node is activation or _KEEPS_UNITS.fullmatch(self.type_of(node)):
                nodes += self.inputs_of(node)
        return [name for node in nodes for name in self.layers_of(node)]

    def source_of(self, node: Any) -> str:
        """Return the type of the op that has computed the node's numbers, which later ones may have rearranged."""
        while _ONLY_REARRANGES.fullmatch(kind := self.type_of(node)) and (inputs := list(self.inputs_of(node))):
            node = inputs[0]
        return kind


def describe_double_softmax(activation: str) -> str:
    return (
        f"A loss that takes logits is given the probabilities of a {activation.lower()}, which flattens the gradients "
        "and keeps the loss from falling far."
    )


def describe_eval_mode(model: str) -> str:
    return f"{model} is updated while all of it is in eval mode, which turns dropout off and fixes batch norm."
