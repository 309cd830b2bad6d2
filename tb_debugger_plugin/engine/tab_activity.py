"""Whether anyone has the tab open, and whether they are done with it."""

import math
import time

_WATCHING_SECONDS = 30  # An open tab asks for changes more often than this.
_REPLY_SECONDS = 0.5  # Quitting waits this long, so that the tab gets its answer.
_IN_USE = "the tab can end only a TensorBoard that tb-debugger run has left behind, and no program uses"


class TabActivity:
    """The tabs' latest activity. Every open tab keeps a request for changes under way, also while it is hidden."""

    def __init__(self) -> None:
        self.may_quit = False
        self._ends = math.inf
        self._visited = -math.inf
        self._used = time.monotonic()

    def note_visit(self) -> None:
        self._visited = self._used = time.monotonic()

    @property
    def is_watching(self) -> bool:
        return time.monotonic() - self._visited < _WATCHING_SECONDS

    def quit(self) -> None:
        if not self.may_quit:
            raise ValueError(_IN_USE)
        self._ends = time.monotonic() + _REPLY_SECONDS

    def is_done(self, idle_seconds: float, has_program: bool) -> bool:
        """Return whether TensorBoard should end. It is asked again and again, once TensorBoard is left on its own."""
        if has_program or not self.may_quit:
            self._used = time.monotonic()
        self.may_quit = not has_program
        return time.monotonic() > min(self._ends, self._used + idle_seconds)
