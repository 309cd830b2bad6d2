"""The weights and buffers that the program's variables hold, besides those that the last calls have left.

A variable that held the state when a pass began is its *home*, and what it holds later is that state's next value.
Any other tree with the structure of the weights is a *copy*, such as a moving average.
"""

import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import jax
import numpy as np

from ....agent.contract import Agent
from ....agent.stacks import user_variables
from ....agent.values import Flaws, State
from ...common.identity import IdentityMap
from ...common.patches import Patches
from ..analysis.roles import Slot
from ..paths import Path, named, numbered
from ..running.models import Reference
from ..running.state import StateTracker
from ..values import flaws_of, value_of_array
from .returns import Returns
from .trees import arrays_in, holders_of, is_readable

_OF_A_MODEL = re.compile(r".+/.+/(kernel|bias|embedding|weight)|(.+/)?batch_stats/.+")
_OF_AN_UPDATE = re.compile(r"(^|/)(\w*grad\w*|gs?|updates?|mu|nu|trace)(/|$)")
_OF_AN_AVERAGE = frozenset(["ema", "avg", "average", "averaged", "shadow", "swa", "polyak", "slow"])
_MOST_STRAYS = 32


class _Found(NamedTuple):
    """What a variable's array is."""

    slot: Slot
    shape: tuple[int, ...]
    copy: Reference | None = None  # The array, unless the variable is a home.


class Variables:
    """Finds that state, and keeps only its names."""

    def __init__(self, agent: Agent, patches: Patches, state: StateTracker, has_overflowed: Callable[[], bool]) -> None:
        """After a pass that `has_overflowed`, no copy is looked at: it may be gradients that the program dropped."""
        self.returns = Returns(self.function_returned, lambda: agent.moment.step)
        self._agent = agent
        self._patches = patches
        self._state = state
        self._has_overflowed = has_overflowed
        self._homes: dict[str, set[Path]] = {}  # By the name of a weight or a buffer.
        self._structures: set[Hashable] = set()  # Of the largest trees that hold nothing but weights.
        self._found: dict[Path, _Found] = {}  # The latest search has found these.
        self._passed = IdentityMap[bool]()  # These are no strays, and an array never changes.
        self._strays: dict[int, weakref.finalize[Any, Any]] = {}  # By the array's id.
        self._gone: list[State] = []  # Strays wait here for the rest, to be reported together.

    def unlisted_state(self) -> Iterator[State]:
        for path, array in self.search().items():
            if found := self._found.get(path):
                is_left_out = self._has_overflowed() if found.copy else array is self._state.array(found.slot.name)
                yield from () if is_left_out else [_state_of(found.slot, array)]

    def search(self) -> dict[Path, Any]:
        """Return the arrays in the user's variables, having noted what they are."""
        self.returns.watch()
        arrays = dict(_arrays_in_variables())
        self._reclaim(arrays.values() if self._strays else ())
        homes = self._find_homes(arrays)
        trees = _trees_of(arrays)
        weights = {path for path, slot in homes.items() if slot.kind == "weight"}
        whole = {start for start, leaves in trees.items() if weights.issuperset(start + end for end, _ in leaves)}
        self._structures |= {frozenset(trees[start]) for start in whole if start[:-1] not in whole}
        copies: set[Path] = set()
        for start, leaves in trees.items():
            if frozenset(leaves) in self._structures and (start not in arrays or _is_named_as_copy(start, weights)):
                copies.update(start + end for end, _ in leaves)
        taken = {id(array) for path, array in arrays.items() if path in homes}
        self._found = {path: _Found(slot, arrays[path].shape) for path, slot in homes.items()}
        for path, array in arrays.items():
            name = named(path)
            is_state = (path in copies or _OF_A_MODEL.fullmatch(name)) and not _OF_AN_UPDATE.search(name)
            if is_state and id(array) not in taken:
                taken.add(id(array))
                slot = Slot(0, name, "buffer" if "batch_stats" in path else "weight")
                self._found[path] = _Found(slot, array.shape, weakref.ref(array))
        shapes = {each.shape for each in self._found.values()}
        for array in (each for each in arrays.values() if each.shape in shapes and id(each) not in taken):
            self._passed[array] = True
        return arrays

    def _find_homes(self, arrays: Mapping[Path, Any]) -> dict[Path, Slot]:
        """Return the homes. Between calls, a variable that merely keeps the last weights does not become one."""
        holders: dict[int, set[Path]] = defaultdict(set)
        for path, array in arrays.items():
            holders[id(array)].add(path)
        homes = {}
        for slot, array in self._state.tracked():
            now, before = holders[id(array)], self._homes.get(slot.name, set()) & arrays.keys()
            if now and (self._state.call or now & before or not before):
                self._homes[slot.name] = before = now
            homes.update(dict.fromkeys(before, slot))
        return homes

    def function_returned(self) -> None:
        """Note the bad state that no variable leads to any more. It is audited as it goes, unless one does again."""
        if self._patches.active and self._agent.demand.until_nan:
            with self._agent.error_boundary, self._agent.health.measuring():
                for state, array in self._find_strays():
                    kept = replace(state, read=repeat(value_of_array(array).on_host()).__next__)
                    self._strays[id(array)] = weakref.finalize(array, self._stray_went, id(array), kept)

    def _stray_went(self, key: int, state: State) -> None:
        self._strays.pop(key, None)
        self._gone.append(state)
        if not self._strays:
            self._audit_gone()

    def _audit_gone(self) -> None:
        gone, self._gone = self._gone, []
        if gone and self._patches.active:
            with self._agent.error_boundary:
                self._agent.faults.model_released(gone)

    def program_ended(self) -> None:
        self.function_returned()
        if self._strays:
            self._reclaim(array for _, array in _arrays_in_variables())
        for stray in list(self._strays.values()):
            stray()

    def _reclaim(self, arrays: Iterable[Any]) -> None:
        for array in arrays:
            if stray := self._strays.pop(id(array), None):
                stray.detach()
                self._passed.discard(array)
        self._audit_gone()

    def _find_strays(self) -> Iterator[tuple[State, Any]]:
        tracked = {id(array): slot for slot, array in self._state.tracked() if array is not None}
        shapes = {each.shape for each in self._found.values()}
        alike = (each for each in jax.live_arrays() if each.shape in shapes or id(each) in tracked)
        arrays = [each for each in alike if not self._passed.get(each) and is_readable(each)]
        bad = {id(each): each for each in arrays if flaws_of(each)}
        reached = {id(array) for _, array in _arrays_in_variables()} & bad.keys() if bad else set()
        for array in (each for each in arrays if id(each) not in reached):
            self._passed[array] = True
        unnamed = [each for key, each in bad.items() if key not in reached and key not in tracked]
        yield from ((_state_of(tracked[key], bad[key]), bad[key]) for key in bad if key in tracked.keys() - reached)
        if unnamed and not self._has_overflowed():
            trees = [dict(arrays_in(each)) for each in holders_of(unnamed[:_MOST_STRAYS])]
            for array in unnamed[:_MOST_STRAYS]:
                endings = {path: tree for tree in trees for path, each in tree.items() if each is array}
                if state := self._by_ending({(): {}} | endings, array, tracked):
                    yield state, array

    def _by_ending(
        self, endings: Mapping[Path, Mapping[Path, Any]], array: Any, tracked: Container[int]
    ) -> State | None:
        """Name a stray by the paths that lead to it, each with its container's arrays. Only its variable is unknown."""
        alike = {path: each for path, each in self._found.items() if path[1:] in endings and each.shape == array.shape}
        longest = max(alike, key=len, default=())
        found = [each for path, each in alike.items() if len(path) == len(longest)]
        # Those are ruled out whose array is still there, and so are copies if it lies among the state's own arrays.
        left = [each for each in found if (each.copy() if each.copy else self._state.array(each.slot.name)) is None]
        if any(id(each) in tracked for each in endings.get(longest[1:], {}).values()):
            left = [each for each in left if not each.copy] or left
        slots = sorted({each.slot for each in left}, key=lambda slot: slot.name)
        if not longest[1:] and (not slots or flaws_of(array) == Flaws(neg_inf=True)):  # It has only a weight's shape.
            return None
        if len(slots) == 1:
            return _state_of(slots[0], array)
        slot = (slots or [found[0].slot])[0]
        name = " or ".join(each.name for each in slots) or f"{slot.name} (a copy)"
        return replace(_state_of(slot, array), name=name, trained=False, known_as=slot.name)


def paths_of(arrays: Sequence[Any]) -> list[Path]:
    """Name each array by the variable that the user has for it. A scalar without one is not shown."""
    names = {id(array): path for path, array in _arrays_in_variables()}
    spare = iter(numbered("argument", len(arrays)))
    return [names.get(id(each)) or (next(spare) if np.ndim(each) else ()) for each in arrays]


def _arrays_in_variables() -> Iterator[tuple[Path, Any]]:
    """Return them with the innermost last. A name that an outer function has too gets the inner one's array."""
    variables = {(name, id(item)): item for name, item in (*user_variables(), *vars(sys.modules["__main__"]).items())}
    for (name, _), item in reversed(variables.items()):
        yield from () if name.startswith("__") else arrays_in(item, (name,))


def _trees_of(arrays: Mapping[Path, Any]) -> dict[Path, list[tuple[Path, tuple[int, ...]]]]:
    """Return for the path of each container or array the paths within it, with their arrays' shapes."""
    trees = defaultdict(list)
    for path, array in arrays.items():
        for size in range(1, len(path) + 1):
            trees[path[:size]].append((path[size:], array.shape))
    return trees


def _is_named_as_copy(path: Path, weights: set[Path]) -> bool:
    """Return whether a lone array is named like a copy, since its shape alone says too little."""
    words = set(path[-1].lower().split("_"))
    return bool(words & _OF_AN_AVERAGE) or ("target" in words and any(each[-1].lower() in words for each in weights))


def _state_of(slot: Slot, array: Any) -> State:
    return State(slot.name, slot.kind, partial(value_of_array, array), trained=slot.trained)
