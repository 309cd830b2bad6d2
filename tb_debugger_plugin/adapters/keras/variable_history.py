"""What a backend may offer Keras besides `KerasBackend`. Importing it must not import Keras."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from ...agent.values import Value
from ...schema.moment import Moment
from ...tensors.dtypes import Array


class SeedHistory(ABC):
    """A memory of the states that random generators had earlier in the step."""

    @abstractmethod
    def seeds_before(self, states: Mapping[str, Any], moment: Moment) -> dict[str, Array]:
        """Return what these state variables held when the guilty pass began, for those that it drew from."""


class VariableHistory(SeedHistory):
    """For a backend that records every variable's earlier value, and keeps a step's gradients for a fault itself."""

    @abstractmethod
    def values_before(self, variables: Mapping[str, Any]) -> dict[str, Value]:
        """Return what these held when the guilty pass began, which may have used what an earlier pass wrote."""

    @abstractmethod
    def name_of_plain(self, variable: Any) -> str:
        """Return the name of a variable that an optimizer trains, and that is the backend's own and not Keras's."""
