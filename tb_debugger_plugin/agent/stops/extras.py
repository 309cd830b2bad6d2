"""The variables and layers' inputs of a saved stop. Most are tensors that it has already, and are saved once."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from ...saved.format import StoredTensor, checksum, encode
from ...saved.writing import Draft
from ...schema.moment import Moment
from ...tensors.limits import MIB
from ...tensors.names import COMPUTED
from ..values import Value
from .stop_values import Shown

_DERIVED_BYTES = 128 * MIB


class Extras:
    """The tensors besides the listed ones. Equal ones are told by their dtype, shape and checksum."""

    def __init__(self, draft: Draft, saved: Iterable[StoredTensor], moment: Moment) -> None:
        self.tensors: list[StoredTensor] = []
        self.aliases: dict[str, str] = {}
        self._draft, self._moment = draft, moment
        self._names = {(each.dtype, each.shape, each.crc32, each.moment): each.name for each in saved}

    def add_variable(self, value: Value) -> str:
        return self._add(f"{COMPUTED}{len(self.tensors)}", value, self._moment)

    def add_derived(self, derived: Mapping[str, Shown]) -> None:
        """Add layers' inputs and attention weights, the latest first, as they are the nearest to the stop."""
        room = _DERIVED_BYTES
        for name, item in derived.items():
            if item.value.nbytes <= room:
                room -= item.value.nbytes
                with suppress(ValueError):  # Attention weights may turn out not to be computable.
                    if (saved_as := self._add(name, item.value, item.moment)) != name:
                        self.aliases[name] = saved_as

    def _add(self, name: str, value: Value, moment: Moment) -> str:
        array = value.numpy()
        key = value.dtype, value.shape, checksum(encode(array)), moment
        if key not in self._names:
            self.tensors.append(self._draft.add(name, moment, array))
            self._names[key] = name
        return self._names[key]
