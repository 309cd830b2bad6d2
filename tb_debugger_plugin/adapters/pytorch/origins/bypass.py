"""A few functions choose another algorithm under a dispatch mode. This runs those past the tracer during an update."""

from collections.abc import Callable
from typing import Any

from .. import private
from ..recording.function_kinds import classify


class Bypass(private.FunctionMode):  # type: ignore[misc]
    """It is on only while an optimizer is traced, since a function mode would turn attention's fast path off."""

    def __init__(self, run_untraced: Callable[..., Any]) -> None:
        super().__init__()
        self._run_untraced = run_untraced
        private.keep_from_compiler(Bypass.__torch_function__)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not private.is_being_compiled() and (kind := classify(function)).is_mode_sensitive:
            return self._run_untraced(kind.name, function, *args, **kwargs or {})
        return function(*args, **kwargs or {})
