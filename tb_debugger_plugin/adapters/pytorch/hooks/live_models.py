"""What the audit needs of PyTorch: the models that are never called, and when one is saved or freed."""

import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ....agent.containers import leaves
from ....agent.contract import Agent
from ....agent.stacks import user_variables
from ....agent.values import State
from ....schema.catalog import Kind
from ...common.identity import IdentityMap, NameMap, existing, free_name
from ...common.imports import ImportWatcher
from ...common.patches import Patches
from .. import private
from ..mode import Mode
from ..models import Models, is_keras, parts_of
from ..recording.recorder import Recorder
from ..values import TorchValue, flaws_of, is_readable, storage_of

_MOST_SAVED = 10_000  # So many items of each container in a checkpoint are looked at.
_SAVERS = {"torch": "save", "safetensors.torch": "save_file", "torch.distributed.checkpoint": "save"}


@dataclass(eq=False)
class LiveModels:
    """Every module that is alive, whether it was built, copied or loaded. None is kept alive."""

    _agent: Agent
    _mode: Mode
    _models: Models
    _recorder: Recorder
    _is_inside_call: Callable[[], bool]
    _names: NameMap = field(default_factory=NameMap)  # Of the models that are never called.
    _until_freed: dict[tuple[int, type], str] = field(default_factory=dict)  # The same, past their weak references.
    _not_built: IdentityMap[bool] = field(default_factory=IdentityMap)  # `Models.made_at` has the others.

    def install(self, patches: Patches) -> None:
        for module in existing(nn.Module):
            self._not_built[module] = True
        private.hook(patches, nn.Module, "__setstate__", self._module_copied)
        watcher = ImportWatcher({name: partial(self._hook_saver, patches, name) for name in _SAVERS})
        patches.on_undo(watcher.stop)
        watcher.start()
        released = private.out_of_sight(self._released)

        def __del__(module: Any) -> None:
            released.state(module)

        for each in (__del__, LiveModels._released):
            private.keep_from_compiler(each)
        patches.set(nn.Module, "__del__", __del__)

    def _module_copied(self, original: Callable[..., None], module: Any, state: Any) -> None:
        original(module, state)
        self._not_built[module] = True

    def _hook_saver(self, patches: Patches, name: str) -> None:
        with self._agent.attempt("watch for checkpoints"):
            private.hook(patches, sys.modules[name], _SAVERS[name], self._save)

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._can_look():
            with self._recorder.paused, self._agent.error_boundary:
                self._agent.faults.model_released(self._spoiled_copies(args[:1]))
                self._agent.faults.checkpoint_saved()
        return result

    def _spoiled_copies(self, saved: Any) -> Iterator[State]:
        """List what a checkpoint has under a weight's name but no model holds, as a moving average in a dict."""
        tensors = leaves(saved, private.is_tensor, "", most=_MOST_SAVED)
        bad = [(f"checkpoint{path[2:]}", each) for path, each in tensors if flaws_of(each)]
        state = [*self._models.state(), *self.unlisted_state()] if bad else []
        held = {storage_of(item.read().raw) for item in state}
        for path, tensor in bad:
            like = next((item for item in state if path.endswith(f".{item.name}") and item.kind != "optimizer"), None)
            if like and storage_of(tensor) not in held and not like.read().flaws():
                yield State(path, like.kind, partial(TorchValue, tensor))

    def _released(self, module: Any) -> None:
        if private.compiler_callback() is not None:
            return
        name = self._until_freed.pop((id(module), type(module)), None)
        facts = self._models.released(module) or (name and (name, False))
        if facts and self._mode.is_checking and self._can_look():
            with self._recorder.paused, self._agent.error_boundary:
                self._agent.faults.model_released(_state_of(module, *facts, seen=set()))

    def _can_look(self) -> bool:
        """Return whether tensors may be read now. A model may be freed at any point of the program."""
        if private.is_being_compiled() or private.is_transformed() or threading.get_ident() != self._mode.thread:
            return False
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return not (is_capturing or self._mode.is_updating or self._is_inside_call())

    def unlisted_state(self) -> Iterator[State]:
        models = self._models
        alive = [each for each, _ in (*models.made_at.items(), *self._not_built.items()) if "_modules" in vars(each)]
        others = [each for each in alive if not (models.is_listed(each) or is_keras(each))]
        inner = {id(child) for each in others for _, child in private.children_of(each)}
        # A Keras layer keeps a second table of its weights, which the Keras adapter lists.
        of_keras = (child for each in filter(is_keras, alive) for _, child in private.children_of(each))
        inner.update(id(each) for each in of_keras if isinstance(each, nn.ParameterDict))
        seen: set[int] | None = None
        for root in others:
            if id(root) not in inner and any(map(is_readable, (*root.parameters(), *root.buffers()))):
                if seen is None:
                    seen = {*models.saved_names(), *models.weight_names.entries}
                yield from _state_of(root, self._name_of(root), False, seen)

    def _name_of(self, root: Any) -> str:
        if (name := self._names.get(root)) is None:
            name = self._names[root] = free_name(_variable_of(root) or type(root).__name__, self._names.is_taken)
            self._until_freed[id(root), type(root)] = name
        return name


def _state_of(model: Any, prefix: str, is_trained: bool, seen: set[int]) -> Iterator[State]:
    for path, module in parts_of(model, prefix):
        for name, tensor in (*module.named_parameters(path, recurse=False), *module.named_buffers(path, recurse=False)):
            if id(tensor) not in seen and is_readable(tensor):
                seen.add(id(tensor))
                kind: Kind = "weight" if isinstance(tensor, nn.Parameter) else "buffer"
                yield State(name, kind, partial(TorchValue, tensor), trained=is_trained and tensor.requires_grad)


def _variable_of(model: Any) -> str:
    """Return the user's variable that holds it, or else an attribute of one, as in `ema.module`."""
    variables = [*user_variables(), *vars(sys.modules["__main__"]).items()]
    tables = [(f"{name}.".removeprefix("self."), _attributes_of(item)) for name, item in variables]
    attributes = [(f"{owner}{key}", each) for owner, table in tables for key, each in table]
    return next((name for name, item in (*variables, *attributes) if item is model and name != "self"), "")


def _attributes_of(item: object) -> list[tuple[str, Any]]:
    try:
        return list(object.__getattribute__(item, "__dict__").items())
    except Exception:  # It has none, or is a proxy that computes them.
        return []
