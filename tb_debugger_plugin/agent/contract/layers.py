"""What the shared code for layers, in adapters/common/layers.py, and the Keras adapter need of a framework."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ...schema.catalog import Kind, Line, TensorInfo
from ...tensors.dtypes import Array
from ...tensors.pictures import Layout
from ..attention import SUFFIX
from ..values import Value
from .adapter import Adapter
from .evidence import ModelCall

# Makes one value of the values of several named tensors.
Derive: TypeAlias = Callable[[Mapping[str, Value]], Value]


@dataclass(frozen=True)
class LayerInfo:
    """What is known of a layer before it runs."""

    name: str
    type: str
    input_name: str  # For when it is called at the top level.
    made_at: tuple[Line, ...] = ()
    layout: Layout = "unknown"
    weights: tuple[str, ...] = ()
    is_model: bool = True  # A top-level call of it is a model call. A loss module's is not.
    is_transparent: bool = False  # A wrapper such as DDP, whose output has a name already.
    has_weights: bool = True  # It, or a layer inside it, has some.
    takes_training: bool = False  # A Keras layer that is in eval mode unless it is called with `training=True`.
    # A sequence layer says which axis is the batch's, in its first output and in its later ones.
    batch_axes: tuple[int, int] | None = None

    def outputs(self) -> list[TensorInfo]:
        """Describe its tensors, as they are listed before it has run."""
        kinds: dict[str, Kind] = {self.name: "activation", f"{self.name}.grad": "gradient"}
        if self.type.lower() == "multiheadattention":
            kinds = {self.name + SUFFIX: "attention", **kinds}
        axes = {self.name: self.batch_axes[0]} if self.batch_axes else {}
        return [
            TensorInfo(name, kind, self.type, stack=self.made_at, batch_axis=axes.get(name))
            for name, kind in kinds.items()
        ]


@dataclass(frozen=True)
class Gradient:
    """A gradient that an optimizer is about to apply. `weight` is the backend's own variable."""

    name: str
    weight: Any
    gradient: Any


@dataclass(frozen=True)
class OptimizerCall:
    """A call of a Keras optimizer, with the gradients that it was handed."""

    optimizer: Any
    gradients: list[Gradient]
    apply: Callable[[list[Any]], Any]  # Takes the gradients, perhaps edited.
    scale: Callable[[], float] | None  # Reads the loss scale of an optimizer that skips overflows.
    # After the call, it says whether the optimizer has only added the gradients up. None means that it never does.
    is_accumulating: Callable[[], bool] | None
    learning_rate: Any = None  # The backend's variable, unless the rate follows a schedule.


class Nesting(threading.local):
    """How deep in a model this thread is."""

    depth = 0
    in_model = False
    layer = ""  # The innermost one that is running.
    calls = 0  # This many have begun so far.

    @contextmanager
    def at(self, depth: int, in_model: bool, layer: str) -> Iterator[None]:
        """Stand at this place in a model for the length of the block."""
        outer = self.depth, self.in_model, self.layer
        self.depth, self.in_model, self.layer = depth, in_model, layer
        try:
            yield
        finally:
            self.depth, self.in_model, self.layer = outer


class Layers(Protocol):
    """A framework's side of a layer's call."""

    @property
    def nesting(self) -> Nesting: ...

    def is_tensor(self, item: object) -> bool:
        """Return whether the item is a tensor that can be reported."""

    def is_tapping(self) -> bool:
        """Return whether layers are to report their tensors now."""

    def records_gradients(self) -> bool:
        """Return whether the ops that run now could be differentiated."""

    def stack(self) -> tuple[Line, ...]:
        """Return the lines that led here, or none where the tensors are listed already."""

    def model_called(self, call: ModelCall) -> None:
        """Hand a model's call on to the agent, or note it in the code that is being traced."""

    def layer_changed(self) -> None:
        """Follow a change of `nesting.layer`."""

    def name_call(self, layer: str) -> str:
        """Count this call of the layer, and return its name."""

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any:
        """Report a tensor that came of these arguments, and return the one to go on with, which may be edited."""

    def emit_derived(self, info: TensorInfo, tensors: Mapping[str, Any], derive: Derive) -> None:
        """Report a value that the program does not compute itself, and that is made of these tensors on request."""


class KerasBackend(Layers, Protocol):
    """A framework's side of Keras's layers, losses and optimizers."""

    def is_untouchable(self) -> bool:
        """Return whether the code that runs must be left alone, as under a transform that has no real tensors."""

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        """List tensors that have not run yet."""

    def name_weight(self, weight: Any, name: str) -> None:
        """Give the framework's own variable the name that Keras has for it."""

    def add_buffers(self, source: Callable[[], Iterable[Any]]) -> None:
        """Note where to find the variables that a skipped batch must not change."""

    def device_of(self, weight: Any) -> str:
        """Return the name of the device that holds the variable."""

    def overwrite(self, weight: Any, array: Array) -> None:
        """Set a variable, or raise ValueError with the reason why it cannot be set."""

    def call_keras_layer(self, layer: Any, info: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a layer, and report its tensors."""

    def call_keras_loss(self, loss: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a loss object, from outside any other."""

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        """Note that `scaled` stands for the loss in the backward pass."""

    def apply_gradients(self, call: OptimizerCall) -> Any:
        """Report and check an update, and apply it unless it is to be skipped."""


class RunsKeras(Adapter):
    """For a framework that can be Keras's backend."""

    @property
    @abstractmethod
    def keras_backend(self) -> KerasBackend: ...
