"""Asking a function that XLA has compiled which of its tensors are finite, since some NaNs exist only there."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from .. import private
from ..graphs.functions import Function, Key, is_unrepeatable
from ..graphs.interpreter import Scope
from ..graphs.variants import Export, Rewrite, VariantSpec
from ..reductions import REDUCIBLE
from ..values import flaws_of

_MOST_TENSORS = 8  # Each takes a compilation. A NaN spreads by itself from the first few.


class XlaFiniteness:
    """One flag for each tensor of a call. Returning the tensors would take as much memory as all of them."""

    def __init__(self, function: Function, args: list[Any], variables: dict[int, Any], path: Key) -> None:
        """`variables` has what each one holds as the call begins, by the id of its handle."""
        self._function, self._args, self._variables, self._path = function, args, variables, path
        self._is_finite = {key: bool(flag) for key, flag in self._run(_flags).items()}
        self._asked = 0

    def corrected(self, key: Key, tensor: Any) -> Any:
        """Return XLA's own value in place of a plain kernel's, if only one of them is finite."""
        if key not in self._is_finite or self._is_finite[key] != bool(flaws_of(tensor)) or self._asked == _MOST_TENSORS:
            return tensor
        self._asked += 1
        flag = Export(key[-1:], tensor.dtype, is_flag=True)
        return self._run(lambda inner: [Export(flag.key, flag.dtype)] if flag in _flags(inner) else []).get(key, tensor)

    def _run(self, exports: Callable[[Function], Iterable[Export]]) -> dict[Key, Any]:
        variant = Rewrite(self._function, VariantSpec(exports), None, Scope()).run()
        spare = {key: private.plain_variable(value) for key, value in self._variables.items()}
        inputs = [spare[id(each)].handle if id(each) in spare else each for each in self._args]
        own = self._function.output_count
        try:
            results = private.call(variant.name, inputs, own + len(variant.exports))[own:]
        except tf.errors.OpError:
            return {}  # The comparison with the real call then says that the fault was not reproduced.
        return {(*self._path, *export.key): each for export, each in zip(variant.exports, results, strict=True)}


def _flags(function: Function) -> Iterator[Export]:
    for node in function.nodes:
        if not (function.callees(node) or node.op in ("Const", "Identity") or is_unrepeatable(node)):
            floats = (each for each in function.outputs(node) if each[1] in REDUCIBLE)
            yield from (Export((reference,), dtype, is_flag=True) for reference, dtype in floats)
