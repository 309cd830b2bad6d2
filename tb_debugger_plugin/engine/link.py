"""This is the contract between the engine and a link. A link hands `intake.receive` messages, and offers this."""

from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from ..schema.control import Orders
from ..schema.samples import Report
from ..schema.variables import Listing
from ..tensors.dtypes import Array
from ..tensors.queries import Answer, Query

# `summaries` is the stock client on the port that only collects numeric summaries.
Client: TypeAlias = Literal["native", "stock", "beholder", "summaries", "saved"]


class Capabilities(Struct, frozen=True):
    """A link declares what its program can do. Neither the engine nor the tab asks which client it is."""

    can_pause: bool = False
    finds_origins: bool = False  # Without this, Run until NaN stops at the first tensor that is not finite.
    stops_on_exceptions: bool = False
    can_save: bool = False
    is_saved: bool = False  # It stands at one stop for good, and its values are on disk.
    samples_health: bool = False
    # Its tensors are layers' and weights', with scopes split at `.` too. Otherwise it sends graphs of ops.
    has_layers: bool = False
    sends_sources: bool = False  # It sends a library's file when asked.
    breaks_on_lines: bool = False  # Without this, a line's circle stands for the tensors that the line computes.
    has_variables: bool = False
    outlives_detach: bool = False  # It stays connected after Detach, and can be paused again.
    needs_server: bool = False  # It raises if the server goes, so it is detached before the server closes.
    why_not_editable: str | None = "This program's values cannot be set."


class Link(Protocol):
    """The engine reaches a program through this. `send` and `resume` run under its lock, and must not block.

    `stop` is the id that the link gave the stop. A request for any other than the current one raises ValueError.
    """

    client: Client  # This is only a label.
    capabilities: Capabilities

    def send(self, orders: Orders) -> None: ...
    def request_source(self, path: str) -> None: ...
    def resume(self, stop: int, orders: Orders, let_through: bool) -> None: ...
    def find_files(self, text: str) -> list[str]: ...
    def ask(self, stop: int, handle: int, slicing: str, query: Query, earlier: int | None = None) -> Answer: ...
    def evaluate(self, stop: int, python: str, operands: list[int | Array], keeps: bool) -> Report | str:
        """Gives a line of text, or with `keeps` the result itself. The expression has placeholders."""

    def list_variables(self, stop: int, frame: int, path: str, start: int) -> Listing: ...
    def read_variable(self, stop: int, frame: int, path: str) -> Report | None:
        """The report is named after the part of the path that leads to a value."""

    def assign(self, stop: int, name: str, slicing: str, value: Array) -> None: ...
    def save(self, stop: int, folder: str) -> str:
        """Gives the saved stop's path, which may take minutes. `folder` is on this machine, and only an offer."""
