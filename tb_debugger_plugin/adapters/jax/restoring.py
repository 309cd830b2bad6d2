"""Giving pytrees of weights and of optimizer state the values of a saved stop."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ...saved.reading import StoredStop
from ..common.saved_state import Misfit, check_alike, the_one_that_fits
from .paths import leaves_with_paths, named
from .running.call import Call
from .running.models import Model
from .values import array_like, is_key

_STATE = "jax.state"
_KEYS = "jax.keys"


def settings_of(call: Call | None, models: Iterable[Model]) -> dict[str, Any]:
    """Return each tensor's path among the step's arguments, by which a pytree is matched, and the keys' kinds."""
    paths = {name: name for model in models for name in model.names}
    keys = {}
    if call:
        roles = call.function.roles
        paths |= {each.name: roles.path_of(each) for each in roles.state}
        given = ((each.name, call.arguments[each.place]) for each in roles.data)
        keys = {name: str(jax.random.key_impl(each)) for name, each in given if is_key(jax.typeof(each).dtype)}
    return {_STATE: paths, _KEYS: keys} if paths else {}


def restore_trees(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
    """Return the batch with the restored pytrees, since those cannot be changed. NNX's objects are changed too."""
    if not any(isinstance(each, jax.Array) for each in jax.tree.leaves(model)):
        return None
    if not (paths := stop.contents.settings.get(_STATE)):
        raise ValueError("this stop holds no JAX weights")
    restored = {"model": _restored(stop, paths, model, "model", prefix)}
    if optimizer is not None:
        restored["optimizer"] = _restored(stop, paths, optimizer, "optimizer", None)
    nnx = sys.modules.get("flax.nnx")
    for word, tree in zip(restored, (model, optimizer), strict=False):
        if nnx and isinstance(tree, nnx.Pytree):
            nnx.update(tree, nnx.state(restored[word]))
            restored[word] = tree
    keys = stop.contents.settings.get(_KEYS, {})
    batch = {name: jax.numpy.array(stop.read(name)) for name in stop.contents.batch}
    batch |= {name: jax.random.wrap_key_data(batch[name], impl=kind) for name, kind in keys.items() if name in batch}
    return batch | restored


def _restored(stop: StoredStop, paths: Mapping[str, str], tree: Any, word: str, prefix: str | None) -> Any:
    leaves = leaves_with_paths(tree)
    own = {named(path): leaf for path, leaf in leaves if _is_state(leaf, path)}
    if not own:
        return tree
    saved = {path: name for name, path in paths.items() if name in stop.tensors}
    first = next(iter(own))
    starts = [path.removesuffix(first) for path in saved if f"/{path}".endswith(f"/{first}") or not first]
    if prefix is not None:
        starts = [each for each in starts if saved[each + first].startswith(prefix) or each.startswith(prefix)]
    if word == "model":  # An optimizer's moments have the paths and the shapes of the weights.
        weights = {each.name for each in stop.contents.catalog if each.kind == "weight"}
        starts = [each for each in starts if any(saved.get(each + path) in weights for path in own)]
    if not starts:
        raise Misfit(f"this {word} does not fit the saved stop, which holds nothing like its {first}")

    def fit(start: str) -> str:
        for path, leaf in own.items():
            if not is_key((kind := jax.typeof(leaf)).dtype) or start + path not in saved:
                check_alike(stop, saved.get(start + path, ""), path, kind.dtype.name, kind.shape)
        return start

    start = the_one_that_fits([(each, each) for each in starts], fit, word)
    new = {path: array_like(leaf, stop.read(saved[start + path])) for path, leaf in own.items()}
    return jax.tree.structure(tree).unflatten([new.get(named(path), leaf) for path, leaf in leaves])


def _is_state(leaf: Any, path: tuple[str, ...]) -> bool:
    """Return whether to restore it. Equinox's Python numbers are not, but Flax's `TrainState` begins `step` as one."""
    if isinstance(leaf, int | float):
        return path[-1:] == ("step",)
    return isinstance(leaf, jax.Array | np.ndarray) and bool(path or leaf.ndim)
