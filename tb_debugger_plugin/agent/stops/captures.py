"""The tensors of the running step, kept so that a stop can show them."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...schema.moment import Moment
from ...tensors.limits import MIB
from ..values import Value

# These bound the tensors that are kept only in case the user looks at them.
BYTES_FOR_EXPECTED_STOP = 2048 * MIB
BYTES_FOR_POSSIBLE_STOP = 512 * MIB
_DERIVED_SHARE = 2  # Layers' inputs and what attention weights are computed from may take half as much again.


@dataclass(eq=False)
class Capture:
    """One computed value of a tensor."""

    value: Value
    moment: Moment
    size: int
    original: Value | None = None  # It is kept beside a copy once, to learn whether the program overwrites it.
    # It was watched ahead of a model call, after so many backward passes, and belongs to that call's batch.
    ahead_at: int | None = None
    is_derived: bool = False  # Such captures have a budget of their own.


class Captures:
    """The latest value of each tensor. Evaluation keeps its own apart, so it displaces nothing."""

    def __init__(self) -> None:
        self.has_overflowed = False  # A tensor of this step found no room.
        self._training: dict[str, Capture] = {}
        self._evaluation: dict[str, Capture] = {}
        self._bytes = {False: 0, True: 0}  # The key is `is_derived`.
        self._is_overwritten: dict[tuple[str, bool], bool] = {}  # The key is the name, and whether in evaluation.

    @property
    def is_empty(self) -> bool:
        return not (self._training or self._evaluation)

    def holds(self, name: str, moment: Moment) -> bool:
        capture = self._shelf(moment).get(name)
        return capture is not None and capture.moment == moment

    def keep(
        self,
        name: str,
        value: Value,
        moment: Moment,
        budget: int | None = None,
        may_borrow: bool = False,
        is_derived: bool = False,
    ) -> Capture | None:
        """Return None if all captures together would pass the `budget`.

        With `may_borrow`, a tensor that no in-place op has been seen to change is kept without a copy.
        """
        shelf, size = self._shelf(moment), value.held_bytes
        if name in shelf:
            self._remove(shelf, name)
        if budget is not None and self._bytes[is_derived] + size > budget // (_DERIVED_SHARE if is_derived else 1):
            self.has_overflowed |= not is_derived
            return None
        is_overwritten = self._is_overwritten.get((name, shelf is self._evaluation))
        borrowed = value.borrow() if may_borrow and not is_overwritten else None
        if borrowed is not None and is_overwritten is False:
            capture = shelf[name] = Capture(borrowed, moment, size)
        else:
            capture = shelf[name] = Capture(value.snapshot(), moment, size, borrowed)
        capture.is_derived = is_derived
        self._bytes[is_derived] += size
        return capture

    def claim_watched(self, moment: Moment, backward_passes: int) -> None:
        """Give the values that were watched ahead of a model's call to the pass or evaluation batch that has begun."""
        for shelf in (self._training, self._evaluation):
            for name in [name for name, capture in shelf.items() if capture.ahead_at == backward_passes]:
                self._move(shelf, name, moment)

    def promote(self, moment: Moment) -> None:
        """Take the latest evaluation batch's values for this step's, since it has turned out to be its pass."""
        self._clear(self._training)
        for name in list(self._evaluation):
            self._move(self._evaluation, name, moment)

    def drop_evaluation(self) -> None:
        self._clear(self._evaluation)

    def drop_before(self, step: int) -> None:
        """Drop the values of earlier steps. The previous step's loss is spared until this step has one."""
        self.has_overflowed = False
        if self._training or self._evaluation:
            self._clear(self._evaluation)
            for name, capture in list(self._training.items()):
                if capture.moment.step < step - (name == "loss"):
                    self._remove(self._training, name)

    def newest_first(self) -> Iterator[tuple[str, Capture]]:
        """Leave out a borrowed tensor that the program has overwritten after all."""
        for name, capture in reversed([*self._training.items(), *self._evaluation.items()]):
            if capture.value.is_intact():
                yield name, capture

    def _shelf(self, moment: Moment) -> dict[str, Capture]:
        return self._training if moment.batch is None else self._evaluation

    def _move(self, shelf: dict[str, Capture], name: str, moment: Moment) -> None:
        if capture := self._remove(shelf, name):
            self._remove(self._shelf(moment), name)
            self._shelf(moment)[name] = Capture(capture.value, moment, capture.size, is_derived=capture.is_derived)
            self._bytes[capture.is_derived] += capture.size

    def _clear(self, shelf: dict[str, Capture]) -> None:
        for name in list(shelf):
            self._remove(shelf, name)

    def _remove(self, shelf: dict[str, Capture], name: str) -> Capture | None:
        if capture := shelf.pop(name, None):
            self._bytes[capture.is_derived] -= capture.size
            key, original = (name, shelf is self._evaluation), capture.original
            if original is not None:
                self._is_overwritten[key] = not (original.is_intact() and original.equals(capture.value))
            elif not capture.value.is_intact():
                self._is_overwritten[key] = True
        return capture
