"""The hook on loading a model's state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from ....agent.contract import Agent, Load
from ...common.loads import line_of_load
from ...common.patches import Patches
from .. import private


@dataclass(eq=False)
class LoadHooks:
    """The hook that reports which keys a load has matched."""

    _agent: Agent

    def install(self, patches: Patches) -> None:
        private.hook(patches, nn.Module, "load_state_dict", self._load)

    def _load(self, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        with self._agent.attempt("look at a checkpoint's keys"):
            given = dict(zip(("state_dict", "strict"), args, strict=False)) | kwargs
            is_lenient = not given.get("strict", True)
            describe = partial(_described, module, given["state_dict"], result, is_lenient)
            self._agent.health.data.checkpoint_loaded(is_lenient, describe)
        return result


def _described(module: Any, state: Any, result: Any, is_lenient: bool) -> Load:
    """Know a tensor by its module and its name there, since a load or a move may replace the tensor itself."""
    owners = {name: id(each) for name, each in module.named_modules(remove_duplicate=False)}

    def places(keys: list[str]) -> dict[str, tuple[int, str]]:
        paths = ((key, *key.rpartition(".")[::2]) for key in keys)
        return {key: (owners[path], name) if path in owners else (id(module), key) for key, path, name in paths}

    unused = set(result.unexpected_keys)
    matched = places([key for key in state if isinstance(key, str) and key not in unused])
    line = line_of_load("load_state_dict") if is_lenient else None
    return Load(matched, places(result.missing_keys), list(result.unexpected_keys), line)
