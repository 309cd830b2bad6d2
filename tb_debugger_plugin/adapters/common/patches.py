"""Replacing a framework's functions, and putting them back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_MISSING = object()


class Patches:
    """The replacements made so far, so that detaching can undo them all."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self.active = True

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Replace a function or a method by `around`, which gets the original and then the arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self.active else original(*args, **kwargs)

        self.replace(owner, name, wrapper)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        if isinstance(owner, type):
            replacement.__signature__ = inspect.signature(getattr(owner, name))  # Keras reads it, unwrapped.
        replacement.autograph_info__ = None  # Or TensorFlow's AutoGraph would rewrite it.
        self.set(owner, name, replacement)

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        """Replace an attribute that is no function."""
        own = vars(owner).get(name, _MISSING)
        setattr(owner, name, replacement)

        def undo() -> None:
            # Another tool may have wrapped ours since. Then ours stays, and only passes calls on.
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if own is _MISSING else setattr(owner, name, own)

        self._undo.append(undo)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()
