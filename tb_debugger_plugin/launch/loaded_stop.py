"""What `tbdbg.load` returns."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..adapters import registry
from ..saved.reading import StoredStop
from ..tensors.dtypes import Array


class _Tensors(Mapping[str, Array]):
    """A stop's tensors, each read from disk whenever it is asked for."""

    def __init__(self, stop: StoredStop, names: Iterable[str]) -> None:
        self._stop, self._names = stop, dict.fromkeys(names)

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return self._stop.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        stored = (self._stop.tensors[name] for name in self._names)
        return "{" + ", ".join(f"{each.name!r}: {each.dtype} {list(each.shape)}" for each in stored) + "}"


class SavedStop:
    """A saved stop, which needs no framework until `restore`. docs/reference/python-api.md has its attributes."""

    def __init__(self, stop: StoredStop) -> None:
        self._stop = stop
        self.path: Path = stop.path
        self.report = None if stop.header.report is None else stop.header.report | {"saved": str(stop.path)}
        self.tensors: Mapping[str, Array] = _Tensors(stop, stop.tensors)
        self.batch: Mapping[str, Array] = _Tensors(stop, stop.contents.batch)

    def restore(self, model: Any, optimizer: Any = None, *, prefix: str | None = None) -> dict[str, Any]:
        """Put the model, the optimizer and the random generators back to where the failing pass began.

        It gives `batch` as tensors of the model's framework. If the program had several models of one shape, `prefix`
        is what the names of the wanted one's weights start with.
        """
        return registry.restore(self._stop, model, optimizer, prefix)

    def __repr__(self) -> str:
        stop = self._stop.header.stop
        return f"<saved stop at step {stop.step}: {stop.text}, in {self.path}>"
