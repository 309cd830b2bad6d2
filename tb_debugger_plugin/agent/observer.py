"""The way to follow a session's steps and tensors from outside, as `tb-debugger record` does."""

from typing import Protocol

from ..schema.catalog import Line
from .steps import Crossed
from .values import Value


class Observer(Protocol):
    """A follower that alone decides what adapters report, so that its session checks nothing."""

    @property
    def wants_tensors(self) -> bool:
        """Whether adapters are to report every tensor now."""

    def moved(self, boundaries: Crossed) -> None:
        """Follow the step across these boundaries. A model call may cross none, and yet bring new weights."""

    def tensor_computed(self, name: str, value: Value) -> None: ...
    def backward_began(self) -> None: ...
    def gradients_ready(self, traced: tuple[Line, ...]) -> None: ...
    def update_ended(self) -> None: ...
