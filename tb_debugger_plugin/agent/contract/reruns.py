"""The one way to run a recorded pass again on a changed batch. Guilty examples and spikes are both found through it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ...tensors.dtypes import Array
from ..values import Value
from .ops import ForwardPass

NO_INDICES = "only Keras's `fit` on arrays shows where a row came from"
NO_ROWS = "the rows of this step's batch were not seen"

Measure: TypeAlias = Literal["loss", "gradient_norm"]


class Outcome(NamedTuple):
    """What a pass has given when it was run again."""

    loss: float | None = None
    gradient_norm: float | None = None  # Or a fixed multiple of it, if it was asked for.
    outputs: Mapping[str, Value] = {}  # The layers' outputs under the tab's names, if they were asked for.
    has_fault: bool = False  # The pass was recorded for a NaN or an exception, and that has come again.

    def of(self, measure: Measure) -> float | None:
        return self.loss if measure == "loss" else self.gradient_norm


class RowSources(NamedTuple):
    """Where the rows of a batch came from, and where the tab can show one."""

    indices: Sequence[int | None] | None = None  # Each row's index in the data set.
    source: str = NO_INDICES  # The name of that data set or, without `indices`, why they are not known.
    part: int = 0  # The number of the pass within its step.
    parts: int = 1
    tensor: str = ""  # The input that shows an example best.
    axis: int = 0  # Its rows lie along this.
    labels: str = ""


class TrainedPass(NamedTuple):
    """A pass of an update, as the experiments take it. Its random draws are the same in every run."""

    forward: ForwardPass
    rows: Sequence[Array]  # As `RecordedPass.rows` gives the whole batch. It is empty if the rows were not seen.
    is_axis_sure: bool = False  # A loader's batch size or the framework's convention says which axis has the rows.


class RecordedPass(ABC):
    """One forward and backward pass of the current step. It is good only until the agent returns to the adapter."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of rows in its batch, or 0 if they were not seen."""

    @property
    @abstractmethod
    def can_run(self) -> bool:
        """Whether it can be run on a changed batch. If not, only `size` and `row_sources` may be asked for."""

    @property
    def why_no_example(self) -> str:
        """Why none of its rows can be named as an example, even if it can be run. Most passes have no such reason."""
        return ""

    @abstractmethod
    def rows(self, count: int) -> list[Array]:
        """Copy the first rows of each tensor that has one for each example, with the rows along the first axis.

        Passes of the same code give their tensors in the same order.
        """

    @abstractmethod
    def run(self, batch: Sequence[Array], *, gradients: bool = False, outputs: bool = False) -> Outcome | None:
        """Run it again with these in the place of `rows(size)`, and leave the program as it was.

        It has the same weights and random draws as before. Return None if it cannot be run so.
        """

    @abstractmethod
    def row_sources(self, guilty: Sequence[int]) -> RowSources:
        """Say where the rows came from. Only the `guilty` ones need be known for sure."""
