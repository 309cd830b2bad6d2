"""Running a forward pass again one op at a time, so that the agent sees each op and may change what it gets or gives.

Experiments are written against this alone. An adapter says what ran, and never what that means.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from ...schema.catalog import Line
from ...tensors.dtypes import Array
from ..values import Value


class CannotRun(Exception):
    """A pass cannot be run again. The message completes "could not be examined, since ..."."""


class Operand(NamedTuple):
    """A tensor that an op is given or gives. Its value is good only until the watcher returns."""

    # It stands for these numbers throughout one run, and for no others: a tensor that is written to gets a new one.
    key: Hashable
    value: Value
    # For a tensor that no op of the run has given: a `weight` is one of a model, trained or frozen, and `batch` is data
    # that the pass was given. Anything else, such as a buffer, a constant or a random key, has none.
    source: Literal["", "weight", "batch"] = ""


class Op(NamedTuple):
    """One op that is about to run. Calls and loops are entered, so only the ops inside them are reported."""

    name: str  # The framework's own, without its namespace: `reshape`, `dot_general`, `Softmax`.
    # Only tensors whose numbers it reads: not one that gives it a shape, nor one that it only overwrites.
    inputs: Sequence[Operand]
    stack: Callable[[], tuple[Line, ...]]  # It is called only ahead of the watcher's return from `after`.
    layer: str = ""  # The innermost one, under the tab's name.
    in_model: bool = False  # It is true too for an op of the outermost model itself.
    reduces: tuple[int, ...] = ()  # It sums, averages or takes the spread or an extreme over these axes of `inputs[0]`.
    is_dropout: bool = False  # It draws which values to drop, by itself or inside a fused attention.


class OpWatcher(Protocol):
    """What is told of each op. An array that it returns has the shape and the dtype of the tensor that it replaces."""

    def before(self, op: Op) -> Mapping[int, Array]:
        """Return, by their place in `op.inputs`, what this op alone is to get in the place of some inputs."""

    def after(self, op: Op, outputs: Sequence[Operand]) -> Mapping[int, Array]:
        """Return, by their place, what all later ops are to get in the place of some outputs."""


class ForwardPass(ABC):
    """A forward pass that can be watched. Nothing of a backward pass or of an update runs."""

    left_in_training_at: Line | None = None  # It stands for an evaluation here, whose model was in training mode.

    @abstractmethod
    def run_ops(self, watcher: OpWatcher, batch: Sequence[Array] | None = None) -> Sequence[Hashable]:
        """Run it, leave the program as it was, and return the keys of its losses or else of its models' outputs.

        `batch` is as for `RecordedPass.run`. A fused batch norm in training is reported as two ops: one that `reduces`
        its input to the statistics, and one that normalises with them. Raise `CannotRun`.
        """
