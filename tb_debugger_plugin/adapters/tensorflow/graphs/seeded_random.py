"""Making seeded random ops draw the same numbers whichever variant of a function runs.

A stateful random op keeps its counter in its kernel, and each variant has kernels of its own, so a variant
would start the sequence again. The op is a Philox generator that moves on by 256 per element, so once a
variant is needed the counter is kept here, and the op's stateless twin draws from it.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from .. import private
from .functions import CALLS, Function, Key, is_seeded

_TWINS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_PHILOX = 1
_PER_ELEMENT = 256


class SeededOp:
    """The stand-in for one seeded op, which keeps that op's counter."""

    def __init__(self, node: Any, op: Any, earlier_runs: int) -> None:
        self._twin = getattr(tf.raw_ops, _TWINS[node.op])
        self._dtype = op.outputs[0].dtype
        self._key, self._stream = node.attr["seed"].i % 2**64, node.attr["seed2"].i % 2**64
        self._earlier_runs = earlier_runs
        self._counter = 0

    def __call__(self, shape: Any, *bounds: Any) -> Any:
        skip = math.prod(shape.tolist()) * _PER_ELEMENT
        start = self._counter + self._earlier_runs * skip
        self._earlier_runs = 0
        self._counter = start + skip
        key, counter = np.array([self._key], np.uint64), np.array([start % 2**64, self._stream], np.uint64)
        rest = {"minval": bounds[0], "maxval": bounds[1]} if bounds else {"dtype": self._dtype}
        with private.unobserved():
            return self._twin(shape=shape, key=key, counter=counter, alg=_PHILOX, **rest).numpy()


def stand_ins_for_seeded_ops(function: Function) -> tuple[dict[Key, SeededOp], bool]:
    """Return a stand-in for each seeded node, and whether every seeded sequence goes on exactly."""
    ops = {}
    is_exact = True
    runs_once: dict[Key, bool] = {(): True}
    compiled: set[Key] = set()
    for inner, path in function.walk():
        if inner.is_xla or path[:-1] in compiled:  # XLA ignores these seeds.
            compiled.add(path)
            continue
        for node in inner.definition.node_def:
            runs_once[(*path, node.name)] = runs_once[path] and node.op in CALLS
            if is_seeded(node) and node.op in _TWINS:
                op = inner.op(node.name)
                ops[(*path, inner.name, node.name)] = SeededOp(node, op, function.runs)
                is_exact &= not function.runs or (runs_once[path] and op.outputs[0].shape.is_fully_defined())
            elif is_seeded(node):
                is_exact = False
    return ops, is_exact
