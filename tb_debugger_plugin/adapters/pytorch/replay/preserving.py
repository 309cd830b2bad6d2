"""Putting back the Python state that the user's code changes when it runs a second time."""

import builtins
import gc
import io
import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch

from ....agent.faults.trials import would_run_twice
from ....agent.stacks import is_users
from ...common.patches import Patches
from .. import private
from ..generators import Generators
from .guard import CannotReplay
from .stand_ins import harmless
from .walk import Place, Walk


@contextmanager
def preserving(roots: Iterable[tuple[str, Any]], may_repeat: bool, copies: Iterable[Any] = ()) -> Iterator[list[str]]:
    """Restore the generators, and the Python state within reach of these named modules, functions and objects.

    The block's use of what cannot be restored, such as a Python generator or a queue, raises `CannotReplay`. If it
    `may_repeat` that, it goes ahead, and the list that is yielded gets the thing's name.
    What the block prints, logs or writes over a file is dropped, since the program has done that already.
    `copies` are dicts from which the block will set modules' attributes.
    """
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if gc.isenabled():  # The tensors that the block makes can then be found among the youngest objects.
            gc.disable()
            stack.callback(gc.enable)
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(Generators(with_host=True).restore)
        uses = _Uses(may_repeat)
        stack.callback(uses.end)
        uses.watch(roots, copies)
        stack.enter_context(redirect_stdout(_Muted(sys.stdout, uses.is_by_block)))
        yield uses.ran_twice


class _Uses:
    """What the block does with things that have no state to copy. Other threads' uses of them go through untouched."""

    def __init__(self, may_repeat: bool) -> None:
        self.ran_twice: list[str] = []
        self._may_repeat = may_repeat
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        self._others = set(frames)
        frames.pop(threading.main_thread().ident or 0, None)  # It only waits for this one, and names everything.
        codes = {frame.f_code for top in frames.values() for frame, _ in traceback.walk_stack(top)}
        users = [each for each in codes if is_users(each.co_filename)]
        shared = {name for it in users for name in (*it.co_names, *it.co_freevars, *it.co_varnames[: it.co_argcount])}
        self._walk = Walk(self._use, shared, locks_arrays=not may_repeat)
        self._patches = Patches()
        self._harmless: dict[int, Any] = {}
        self._owners: set[int | None] = set()  # These hold something that has run twice.

    def watch(self, roots: Iterable[tuple[str, Any]], copies: Iterable[Any]) -> None:
        with private.unobserved():
            self._walk.visit(roots)
            self._walk.visit(("the model", each) for each in copies)  # By now most of what they hold has its name.
        self._patches.wrap(logging.Logger, "handle", lambda handle, *args: self.is_by_block() or handle(*args))
        for owner in (builtins, io, Path):
            self._patches.wrap(owner, "open", self._open)
        self._patches.wrap(torch, "save", self._save)

    def end(self) -> None:
        self._patches.undo()
        with private.unobserved():
            self._walk.restore(but_for=self._owners)
        del self._walk  # A stand-in may outlive the block, and must not keep the copies alive.

    def is_by_block(self) -> bool:
        """Return whether the block is running this. On an accelerator, its backward pass has a lasting thread."""
        return self._patches.active and (threading.get_ident() not in self._others or private.in_backward())

    def _use(self, item: Any, place: Place) -> Any:
        if not self.is_by_block():
            return item
        if id(item) not in self._harmless:
            self._harmless[id(item)] = harmless(item, self._walk.on_exit)
        if (other := self._harmless[id(item)]) is not None:
            return other
        self._repeat(place.name)
        self._owners.add(place.owner)
        return item

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "a" in mode and self.is_by_block():
            self._repeat(f"the file {file}")
        if "w" in mode and self._is_programs(file):
            file = Path(os.devnull)
        return original(file, mode, *args, **kwargs)

    def _save(self, original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_programs(f):
            original(obj, f, *args, **kwargs)

    def _is_programs(self, file: Any) -> bool:
        """Return whether the block is about to replace a file, with what may be a trial's numbers."""
        return self.is_by_block() and isinstance(file, str | os.PathLike) and os.path.isfile(file)

    def _repeat(self, name: str) -> None:
        if not self._may_repeat:
            raise CannotReplay(would_run_twice(name))
        if name not in self.ran_twice:
            self.ran_twice.append(name)


class _Muted:
    """A stream that drops what the block writes, and passes on what other threads write."""

    def __init__(self, stream: TextIO, is_by_block: Callable[[], bool]) -> None:
        self._stream, self._is_by_block = stream, is_by_block

    def write(self, text: str) -> int:
        return len(text) if self._is_by_block() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
