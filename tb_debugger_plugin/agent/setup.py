"""How the user has started the debugger, and what follows from that for a fault."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .faults.options import FaultOptions
from .spill import Spill


class Setup:
    """The options in force, and whether anybody can be asked at a fault."""

    def __init__(
        self, options: FaultOptions, has_server: bool, is_observed: bool, is_connected: Callable[[], bool]
    ) -> None:
        self.options = options
        self.has_server = has_server  # Without one, no TensorBoard will ever be connected.
        self.traces_ops = options.traces_ops  # The user wants every op watched as it runs, in place of a replay.
        # Nobody will ever look at a tensor, so only Health ever changes the demand.
        self.only_checks = not (has_server or options.save or is_observed)
        self.is_in_block = False  # The program may go on without the debugger after a `tbdbg.check` block.
        self.spill = Spill(lambda: self.options.save)
        self._is_connected = is_connected

    @contextmanager
    def using(self, options: FaultOptions) -> Iterator[None]:
        """Put a `tbdbg.check` block's options in force."""
        outer = self.options, self.is_in_block
        self.options, self.is_in_block = options, True
        try:
            yield
        finally:
            self.options, self.is_in_block = outer

    @property
    def can_pause(self) -> bool:
        """Whether a TensorBoard is there to release the program."""
        return self.has_server and self._is_connected()

    @property
    def shows_faults(self) -> bool:
        """Whether a fault's tensors are wanted, for the tab or for a saved stop."""
        return self.options.save is not None or (self.has_server and self._is_connected())

    @property
    def ends_at_fault(self) -> bool:
        """Whether the first fault ends the run."""
        return self.options.on_fault == "exit"

    @property
    def never_lets_through(self) -> bool:
        """Whether every bad update will be dropped, because nobody is ever asked."""
        return self.options.on_fault != "pause" or not self.has_server
