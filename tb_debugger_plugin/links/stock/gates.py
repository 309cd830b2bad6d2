"""The open gates of a stock client. A gate is TensorFlow's switch on one debug op.

The client sends a tensor only through an open gate, and then waits for exactly one reply: a missing one
hangs it, and a surplus one lets a later breakpoint run through. Two rules keep the count right.

- Gates are only ever opened as READ_WRITE, never READ_ONLY, so every gated value takes one reply. That
  holds for gates that an earlier TensorBoard left open, too.
- Gates are closed only in the reply to a run's start, when no op can be waiting behind one. Until then,
  values that are no longer wanted are answered at once.
"""

from typing import TypeAlias

from ...protocol.stock import reply

Gate: TypeAlias = tuple[str, int, str]


class Gates:
    """One client's gates, with the replies that open and close them."""

    def __init__(self) -> None:
        self._open: set[Gate] = set()
        self._last_wanted: frozenset[Gate] | None = None

    def saw(self, gate: Gate) -> None:
        self._open.add(gate)

    def forget_open(self) -> None:
        """Take all gates for closed, as a graph may be from a new process. If not, `saw` learns of them again."""
        self._open, self._last_wanted = set(), None

    def open_more(self, wanted: frozenset[Gate]) -> bytes:
        if wanted is self._last_wanted:
            return b""
        opened, self._last_wanted = wanted - self._open, wanted
        self._open |= opened
        return reply(opened)

    def set_exactly(self, wanted: frozenset[Gate]) -> bytes:
        opened, closed = wanted - self._open, self._open - wanted
        self._open, self._last_wanted = set(wanted), wanted
        return reply(opened, closed) if opened or closed else b""
