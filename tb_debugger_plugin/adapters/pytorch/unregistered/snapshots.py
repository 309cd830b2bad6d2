"""Snapshots of that state, for Skip update and for a replay to start from.

Most such tensors are constants, and a frozen model is too large to copy at every step. So steps 1, 2, 4 and so on are
surveys, which look at all of them. What a survey sees change within its step is followed at every step from then on.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from ....agent.stacks import is_users_class
from ....tensors.limits import MIB
from ...common.identity import IdentityMap
from .. import private
from ..replay.tables import MISSING
from .notes import UNKNOWN, Note, checksum
from .places import Path, places_of, put, value_at

_SURVEYED_BYTES = 32 * MIB  # A survey copies this much, smallest first. Of the rest it takes only checksums.
_FOLLOWED_BYTES = 256 * MIB
# This much of the user's own modules is followed from the start, since a mean may begin late or move now and then.
_PRESUMED_BYTES = MIB // 4


class _Place(NamedTuple):
    module: Any
    path: Path
    then: Note
    item: Any  # It holds this now.


class Snapshots:
    """The notes of every module's places. No model is kept alive."""

    def __init__(self, on_overflow: Callable[[], None], is_elsewhere: Callable[[Any], bool]) -> None:
        self._on_overflow, self._is_elsewhere = on_overflow, is_elsewhere
        self.followed: IdentityMap[dict[Path, Note]] = IdentityMap()  # These are as the step found them.
        self._surveyed: IdentityMap[dict[Path, Note]] = IdentityMap()  # The others, as their latest survey did.
        self._in_survey: IdentityMap[bool] = IdentityMap()
        self._new: IdentityMap[bool] = IdentityMap()  # No step has begun with these modules yet.
        self._late: IdentityMap[list[tuple[Path, Any, Any]]] = IdentityMap()  # A spoiled value, and the earlier one.
        self._steps = self._copied_bytes = self._followed_bytes = 0
        self.is_surveying = False

    def add_model(self, root: Any) -> None:
        """Follow a model. If it is first called in the middle of a step, it joins that step's snapshot."""
        new = [each for each in root.modules() if self._surveyed.get(each) is None]
        for module in new:
            self._surveyed[module], self._new[module] = {}, True
        if self._steps:
            self._survey(new)

    def snapshot(self) -> None:
        if self.is_surveying:
            self.end_survey()
        if self._late.entries:
            self._put_back_late()
        if self.followed.entries:
            self._refresh()
        self._steps += 1
        due = self._new if self._steps & (self._steps - 1) else self._surveyed
        if due.entries:
            self._new = IdentityMap()
            self._survey([module for module, _ in due.items()], recounts=True)

    def forget(self) -> None:
        self._steps, self.is_surveying = 0, False
        self.followed, self._in_survey = IdentityMap(), IdentityMap()
        for _, notes in self._surveyed.items():
            notes.clear()

    def _put_back_late(self) -> None:
        late, self._late = self._late, IdentityMap()
        for module, places in late.items():
            for path, spoiled, earlier in places:
                if value_at(module, path) is spoiled:
                    put(module, path, earlier)

    def _refresh(self) -> None:
        """Most steps have the same tensors as the last, and then one op refreshes all the copies."""
        same = []
        with private.unobserved():
            for module, notes in self.followed.items():
                for path, note in notes.items():
                    if (item := value_at(module, path)) is note.item and note.fits_copy():
                        same.append(note)
                    else:
                        notes[path] = Note.of(item).keep(note.is_written)
            if same:
                private.copy_each([each.copy for each in same], [each.tensor for each in same])

    def _survey(self, modules: list[Any], recounts: bool = False) -> None:
        """If it `recounts` the bytes, those of models that are gone are free again."""
        with private.unobserved(), torch.inference_mode(False):
            found = []
            for module in modules:
                followed, notes = self.followed.get(module) or (), {}
                for path, item in places_of(module):
                    if path not in followed:
                        notes[path] = Note.of(item)
                        found += [(module, path, notes)] if notes[path].size else []
                self._surveyed[module], self._in_survey[module] = notes, True
            self.is_surveying = True
            if recounts:
                copied = (it for _, notes in self._surveyed.items() for it in notes.values() if it.copy is not None)
                self._copied_bytes = sum(each.size for each in copied)
                self._followed_bytes = sum(it.size for _, notes in self.followed.items() for it in notes.values())
            if found:
                self._look_at(sorted(found, key=lambda each: each[2][each[1]].size))

    def _look_at(self, tensors: list[tuple[Any, Path, dict[Path, Note]]]) -> None:
        """Copy what fits. An attribute may be an output, and holding it through the step then costs memory too."""
        held = self._followed_bytes
        for module, path, notes in tensors:
            note = notes[path]
            is_weight = type(note.item) is torch.nn.Parameter
            if (note.size if is_weight else (held := held + note.size)) > _FOLLOWED_BYTES:
                notes[path] = Note(UNKNOWN)
            elif self._followed_bytes + note.size <= _PRESUMED_BYTES and is_users_class(type(module)):
                self._follow(module, path, note.keep(), note.size)
            elif self._copied_bytes + note.size <= _SURVEYED_BYTES:
                self._copied_bytes += note.size
                note.keep()
            else:
                note.checksum = checksum(note.tensor)

    def end_survey(self) -> None:
        """Follow what the step has changed. What changes between steps, as a teacher's weights do, needs no undoing."""
        with private.unobserved():
            changed = []
            for place in self._not_followed(self._in_survey):
                then = place.then
                then.is_written = then.differs() if then.checksum is None else checksum(then.tensor) != then.checksum
                changed += [place] if then.is_written or then.is_replaced_by(place.item) else []
            self._follow_what_fits(changed)
        for module, _ in self._in_survey.items():  # Only a copy is of use from here on, and the rest may be freed.
            notes = self._surveyed.get(module) or {}
            uncopied = [path for path, it in notes.items() if it.copy is None and (it.size or torch.is_tensor(it.item))]
            notes.update((path, Note(UNKNOWN)) for path in uncopied)
        self._in_survey, self.is_surveying = IdentityMap(), False

    def _follow_what_fits(self, places: list[_Place]) -> None:
        for now, (module, path, then, _) in sorted(
            ((Note.of(it.item), it) for it in places), key=lambda it: it[0].size
        ):
            if self._followed_bytes + now.size > _FOLLOWED_BYTES:
                self._on_overflow()
            elif now.size or now.is_float:
                self._follow(module, path, then, now.size)

    def _follow(self, module: Any, path: Path, note: Note, size: int) -> None:
        self._followed_bytes += size
        if (notes := self.followed.get(module)) is None:
            notes = self.followed[module] = {}
        notes[path] = note
        (self._surveyed.get(module) or {}).pop(path, None)

    def _not_followed(self, modules: IdentityMap[Any]) -> list[_Place]:
        """Return these modules' other places. An attribute may have been made since the survey."""
        found = []
        for module, _ in modules.items() if self._steps else ():
            notes, followed = self._surveyed.get(module) or {}, self.followed.get(module) or ()
            for path, item in () if self._is_elsewhere(module) else places_of(module):
                if path in notes or (len(path) == 1 and path not in followed):
                    found.append(_Place(module, path, notes.get(path) or Note(MISSING), item))
        return found

    def _of_step(self) -> list[_Place]:
        """Return the places whose notes are of this step's beginning."""
        own = [(module, notes) for module, notes in self.followed.items() if not self._is_elsewhere(module)]
        followed = [_Place(it, path, then, value_at(it, path)) for it, notes in own for path, then in notes.items()]
        return followed + self._not_followed(self._in_survey)

    def before_step(self) -> list[tuple[Any, Any]]:
        """Return each tensor that the step has changed or replaced, with a copy of how the step found it."""
        with private.unobserved():
            copied = (each for each in self._of_step() if each.then.copy is not None and torch.is_tensor(each.item))
            return [(it.item, it.then.copy) for it in copied if it.then.is_replaced_by(it.item) or it.then.differs()]

    def running(self) -> dict[Hashable, tuple[Any, Any]]:
        """Return by their place the followed tensors, each with its copy."""
        notes = [(module, path, note.copy) for module, notes in self.followed.items() for path, note in notes.items()]
        return {(id(module), path): (value_at(module, path), copy) for module, path, copy in notes if copy is not None}

    def roll_back(self) -> list[Any]:
        """Put back what a skipped batch has changed, and return the tensors written to.

        What began to change after its latest survey goes back to that, but only if it has been spoiled.
        """
        with private.unobserved():
            places = self._of_step()
            older = (each for each in self._not_followed(self._surveyed) if not self._in_survey.get(each.module))
            known = (each for each in older if each.then.item is not UNKNOWN)
            spoiled = [each for each in known if Note.of(each.item).is_spoiled and not each.then.is_spoiled]
            self.end_survey()
            for each in spoiled:
                each.then.is_written = True
            self._follow_what_fits(spoiled)
            floats = [each for each in (*places, *spoiled) if _goes_back(each.item)]
            replaced = [each for each in floats if each.then.is_replaced_by(each.item)]
            written = [each for each in floats if each.then.write_back()]
            changed = {id(each.module) for each in (*replaced, *written)}
            # A flag may say that the first batch has initialized the tensor beside it.
            flags = [each for each in places if type(each.item) is bool and id(each.module) in changed]
            for each in (*replaced, *flags):
                self._bind_again(*each)
            return [each.then.tensor for each in written]

    def _bind_again(self, module: Any, path: Path, then: Note, item: Any) -> None:
        """It may as well be an output that the loop is about to use. So its type, shape and graph last for the step."""
        earlier, has_gradient = then.item, torch.is_tensor(item) and item.requires_grad
        is_alike = isinstance(earlier, type(item)) and np.shape(earlier) == np.shape(item)
        if is_alike and not has_gradient:
            put(module, path, earlier)
        elif (is_alike or not has_gradient) and Note.of(item).is_spoiled:
            if has_gradient and type(earlier) is torch.Tensor:
                earlier = earlier.detach().requires_grad_()
            self._late[module] = [*(self._late.get(module) or ()), (path, item, earlier)]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Start the block from the snapshot, and come back to the present after it."""
        with private.unobserved():
            places = [each for each in self._of_step() if each.then.size or isinstance(each.then.item, float)]
            replaced = [each for each in places if each.then.is_replaced_by(each.item)]
            written = [(each.then, Note.of(each.then.item).keep()) for each in places if each.then.differs()]
        try:
            with private.unobserved():
                for module, path, then, _ in replaced:
                    put(module, path, then.item)
                for then, _ in written:
                    then.write_back()
            yield
        finally:
            with private.unobserved():
                for module, path, _, item in replaced:
                    put(module, path, item)
                for _, present in written:
                    present.write_back()


def _goes_back(item: Any) -> bool:
    """Return whether a skip restores it. Python's and NumPy's numbers mostly count things, and so move on if finite."""
    now = Note.of(item)
    return now.is_float if torch.is_tensor(item) else now.is_spoiled
