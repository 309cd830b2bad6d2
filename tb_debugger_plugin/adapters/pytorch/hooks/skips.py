"""Skipping an update as a loss scaler does, by leaving the optimizer's own code uncalled."""

import functools
from collections.abc import Callable, Iterable
from types import CellType
from typing import Any

import torch

from ...common.patches import Patches
from .. import private


class _Abandoned(BaseException):
    """The way out of a `step` whose closure has computed the bad gradients. It holds the closure's loss."""


class Skips:
    """The optimizers whose running update is skipped.

    PyTorch wraps each class's `step` in a function that runs its hooks. A skip happens inside that function, so it
    holds however the program has got at `step`: a scheduler keeps the method that it found when it was made.
    """

    def __init__(self, patches: Patches) -> None:
        self.uncalled: list[Any] = []
        self._patches = patches
        self._guarded: set[type] = set()
        self._guards: list[Callable[..., Any]] = []

    def skip(self, optimizers: Iterable[Any], gradients: Iterable[Any]) -> None:
        """Leave them uncalled until `end`. The gradients become zeros, which the program can log, clip and add to."""
        for optimizer in optimizers:
            self.guard(optimizer)
            self.uncalled.append(optimizer)
        with torch.no_grad():
            for gradient in gradients:
                gradient.zero_()

    def end(self, optimizer: Any) -> None:
        self.uncalled[:] = [each for each in self.uncalled if each is not optimizer]

    def has(self, optimizer: Any) -> bool:
        return any(each is optimizer for each in self.uncalled)

    def abandon(self, loss: Any) -> None:
        """Leave the guarded `step` that has called its closure, and have it return this."""
        if self._patches.active:
            raise _Abandoned(loss)

    def guard(self, optimizer: Any) -> None:
        """Make its updates skippable. Most optimizers need that only at a fault, so a healthy step pays nothing."""
        if type(optimizer) not in self._guarded and self._patches.active:
            self._guarded.add(type(optimizer))
            for cell in private.step_cells(type(optimizer)):
                if cell.cell_contents not in self._guards:
                    self._guard_cell(cell)

    def _guard_cell(self, cell: CellType) -> None:
        original, uncalled = cell.cell_contents, self.uncalled

        @functools.wraps(original)
        def step(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if uncalled and any(each is optimizer for each in uncalled):
                return None
            try:
                return original(optimizer, *args, **kwargs)
            except _Abandoned as abandoned:
                return abandoned.args[0]

        private.keep_from_compiler(step)
        self._guards.append(step)
        cell.cell_contents = step
        self._patches.on_undo(functools.partial(setattr, cell, "cell_contents", original))
