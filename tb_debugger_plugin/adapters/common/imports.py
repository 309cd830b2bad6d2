"""Running code as soon as the program has imported a module."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


class ImportWatcher(importlib.abc.MetaPathFinder):
    """An import hook that calls each module's callback once, when that module has been imported whole."""

    def __init__(self, callbacks: dict[str, Callable[[], None]]) -> None:
        self._waiting = dict(callbacks)
        self._importing = 0

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        self._call_ready()

    def stop(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _call_ready(self) -> None:
        # TensorFlow and Keras import each other, so neither is whole until the outer import ends.
        for name in [] if self._importing else list(self._waiting):
            if sys.modules.get(name) is not None and (callback := self._waiting.pop(name, None)):
                callback()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, ImportWatcher))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if not isinstance(loader, importlib.machinery.SourceFileLoader):
            return spec
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            self._importing += 1
            try:
                execute(module)
            except BaseException as error:
                # The error stays the program's own. What the module has imported until then is whole, and is hooked.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                sys.modules.pop(name, None)
                raise
            finally:
                self._importing -= 1
                self._call_ready()

        vars(loader)["exec_module"] = execute_then_call
        return spec
