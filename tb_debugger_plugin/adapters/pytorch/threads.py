"""Following the threads that train, since reading a gradient that another thread is writing can crash."""

import threading
from collections.abc import Callable

from . import private


class _Farewell:
    """A callback for the end of a thread. It is kept in the thread's own storage, which Python then clears."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end, self._thread = on_end, threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self._thread:
            self._on_end()


class ThreadSet(list[int]):
    """The identities of the threads that are inside this context."""

    def __enter__(self) -> None:
        self.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self.remove(threading.get_ident())


class TrainingThreads:
    """Whether several threads train at once. One that takes over from another for good does not count."""

    def __init__(self, is_mid_step: Callable[[], bool]) -> None:
        self.are_several = False
        self.latest: int | None = None  # This one has last called a model with gradients.
        self.replicas = ThreadSet()  # These run `DataParallel`'s replicas, while their trainer waits.
        self._is_mid_step = is_mid_step
        self._earlier: set[int] = set()
        self._own = threading.local()

    def at_thread_end(self, on_end: Callable[[], None]) -> None:
        """Call back as this thread ends. A mode left on it is freed too late, which can abort the process."""
        if not hasattr(self._own, "farewell"):
            is_main = threading.get_ident() == threading.main_thread().ident
            self._own.farewell = None if is_main else _Farewell(on_end)

    def took_over(self, thread: int) -> None:
        alive = _alive()
        self._earlier &= alive
        if self.latest is not None and self.latest in alive:
            self.are_several |= thread in self._earlier or self._is_mid_step()
            self._earlier.add(self.latest)
        self.latest = thread

    def is_elsewhere(self, trainer: int | None) -> bool:
        """Return whether that thread runs on, so that what it trains may change at any time."""
        thread = threading.get_ident()
        if trainer in (None, thread):
            return False
        is_waiting_for_this = not self.are_several and (private.in_backward() or thread in self.replicas)
        return not is_waiting_for_this and trainer in _alive()


def _alive() -> set[int | None]:
    return {each.ident for each in threading.enumerate()}
