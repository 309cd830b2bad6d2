"""The contract between the engine and a link, which hands `intake.receive` its messages and offers `Link`."""

from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from ..schema.control import Orders
from ..schema.value_report import Report
from ..schema.variables import Listing
from ..tensors.dtypes import Array
from ..tensors.libraries import OperandInfo
from ..tensors.queries import Answer, Query

# `summaries` is the stock client on the port that only collects numeric summaries.
Client: TypeAlias = Literal["native", "stock", "beholder", "summaries", "saved"]


class Capabilities(Struct, frozen=True):
    """What a link's program can do. Neither the engine nor the tab asks which client it is."""

    can_pause: bool = False
    finds_origins: bool = False  # Without this, Run until NaN stops at the first tensor that is not finite.
    stops_on_exceptions: bool = False
    can_save: bool = False
    is_saved: bool = False  # Stands at one stop for good, and its values are on disk.
    samples_health: bool = False
    runs_experiments: bool = False
    # Its tensors are layers' and weights', with scopes split at `.` too. Otherwise it sends graphs of ops.
    has_layers: bool = False
    sends_sources: bool = False  # Sends a library's file when asked.
    breaks_on_lines: bool = False  # Without this, a line's circle stands for the tensors that the line computes.
    has_variables: bool = False
    outlives_detach: bool = False  # Stays connected after Detach, and can be paused again.
    needs_server: bool = False  # Raises if the server goes, so it is detached before the server closes.
    why_not_editable: str | None = "This program's values cannot be set."


class Link(Protocol):
    """The engine's way to a program. `send` and `resume` run under the engine's lock, and must not block.

    `stop` is the id that the link gave the stop. A request for any other than the current one raises ValueError.
    The methods from `request_source` on are optional: their defaults suit a link that lacks the capability.
    """

    client: Client  # Only a label.
    capabilities: Capabilities

    def send(self, orders: Orders) -> None: ...
    def resume(self, stop: int, orders: Orders, let_through: bool) -> None: ...
    def ask(self, stop: int, handle: int, slicing: str, query: Query, earlier: int | None = None) -> Answer: ...
    def list_variables(self, stop: int, frame: int, path: str, start: int) -> Listing: ...
    def evaluate(
        self, stop: int, python: str, operands: list[int | Array], infos: list[OperandInfo], keeps: bool
    ) -> Report | str:
        """Return the result as a line of text, or with `keeps` as a report. The expression has placeholders."""

    def request_source(self, path: str) -> None:
        """Ask the program for a library's file. A path that a program names is never read from this machine."""
        return

    def find_files(self, text: str) -> list[str]:
        return []

    def read_variable(self, stop: int, frame: int, path: str) -> Report | None:
        """Return a variable's value, named after the part of the path that leads to it, or None if there is none."""
        return None

    def assign(self, stop: int, name: str, slicing: str, value: Array) -> None:
        raise ValueError(self.capabilities.why_not_editable)

    def save(self, stop: int, folder: str) -> str:
        """Save the stop, which may take minutes, and return its path. `folder` is local, and only an offer."""
        raise ValueError("this program cannot save a stop")
