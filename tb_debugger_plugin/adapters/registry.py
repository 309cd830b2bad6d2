"""Hooking into each framework that the program imports, and reading tensors of any of them."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..agent.error_boundary import warn
from ..agent.session import Session
from ..agent.values import Value
from ..tensors.dtypes import as_array
from .imports import ImportWatcher
from .patches import Patches

if TYPE_CHECKING:
    from .pytorch.adapter import TorchAdapter
    from .tensorflow.adapter import TensorFlowAdapter


def value_of(tensor: object) -> Value:
    """ValueError if it is no tensor and no array."""
    if (torch := sys.modules.get("torch")) and isinstance(tensor, torch.Tensor):
        from .pytorch.values import TorchValue

        return TorchValue(tensor.detach())
    if (keras := sys.modules.get("keras")) and isinstance(tensor, keras.Variable):
        return value_of(tensor.value)
    if (tf := sys.modules.get("tensorflow")) and (tf.is_tensor(tensor) or isinstance(tensor, tf.IndexedSlices)):
        from .tensorflow.values import value_of_tensor

        return value_of_tensor(tensor)
    return Value(as_array(tensor))


class Frameworks:
    def __init__(self, session: Session) -> None:
        self.torch: TorchAdapter | None = None
        self.tensorflow: TensorFlowAdapter | None = None
        self._session, self._patches = session, Patches()
        hooks = {"torch": self._hook_torch, "tensorflow": self._hook_tensorflow, "keras": self._hook_keras}
        self._imports = ImportWatcher({name: self._shielded(hook) for name, hook in hooks.items()})

    def start(self) -> None:
        self._imports.start()

    def stop(self) -> None:
        self._imports.stop()
        self._patches.undo()

    def _shielded(self, hook: Callable[[], None]) -> Callable[[], None]:
        def run() -> None:
            with self._session.shield:
                hook()

        return run

    def _hook_torch(self) -> None:
        from .pytorch.adapter import TorchAdapter

        self.torch = TorchAdapter(self._session, self._patches)

    def _hook_tensorflow(self) -> None:
        from .tensorflow.adapter import TensorFlowAdapter

        self.tensorflow = TensorFlowAdapter(self._session, self._patches)

    def _hook_keras(self) -> None:
        name = sys.modules["keras"].backend.backend()
        backend = {"tensorflow": self.tensorflow, "torch": self.torch}.get(name)
        if backend is None:
            text = (
                f"Keras is running on its {name} backend, which the debugger does not support: its layers are "
                "not checked. Set KERAS_BACKEND to tensorflow or torch."
            )
            warn(text)
            self._session.cannot_see("backend", text)
            return
        from .keras.adapter import KerasAdapter

        KerasAdapter(self._session, self._patches, backend, value_of)
