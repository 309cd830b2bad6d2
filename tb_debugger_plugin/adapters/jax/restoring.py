"""This gives pytrees of weights and of optimizer state the values of a saved stop."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ...saved.reading import StoredStop
from .paths import leaves_with_paths, named
from .running.call import Call
from .running.holdings import Model
from .values import array_like, is_key

_STATE, _KEYS = "jax.state", "jax.keys"


def settings_of(call: Call | None, models: Iterable[Model]) -> dict[str, Any]:
    """A tensor's name may be shorter than its path among the step's arguments, which is what a pytree is matched by."""
    paths = {name: name for model in models for name in model.names}
    keys = {}
    if call:
        layout = call.program.layout
        paths |= {each.name: layout.path_of(each) for each in layout.state}
        given = ((each.name, call.arguments[each.place]) for each in layout.data)
        keys = {name: str(jax.random.key_impl(each)) for name, each in given if is_key(jax.typeof(each).dtype)}
    return {_STATE: paths, _KEYS: keys} if paths else {}


def restore_trees(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
    """A pytree cannot be changed, so the restored ones are given beside the batch. NNX's objects are changed too."""
    if not any(isinstance(each, jax.Array) for each in jax.tree.leaves(model)):
        return None
    if not (paths := stop.contents.settings.get(_STATE)):
        raise ValueError("this stop holds no JAX weights")
    trees = {"model": model} if optimizer is None else {"model": model, "optimizer": optimizer}
    restored = {
        word: _restored(stop, paths, tree, word, prefix if word == "model" else None) for word, tree in trees.items()
    }
    nnx = sys.modules.get("flax.nnx")
    for word, tree in trees.items():
        if nnx and isinstance(tree, nnx.Pytree):
            nnx.update(tree, nnx.state(restored[word]))
            restored[word] = tree
    keys = stop.contents.settings.get(_KEYS, {})
    batch = {name: jax.numpy.array(stop.read(name)) for name in stop.contents.batch}
    return (
        batch
        | {name: jax.random.wrap_key_data(batch[name], impl=kind) for name, kind in keys.items() if name in batch}
        | restored
    )


def _restored(stop: StoredStop, paths: Mapping[str, str], tree: Any, word: str, prefix: str | None) -> Any:
    leaves = leaves_with_paths(tree)
    own = {
        named(path): leaf
        for path, leaf in leaves
        if isinstance(leaf, jax.Array | np.ndarray | int | float)
        and (path or np.ndim(leaf))
        and not _is_static(leaf, path)
    }
    if not own:
        return tree
    saved = {path: name for name, path in paths.items() if name in stop.tensors}
    first = next(iter(own))
    starts = [path.removesuffix(first) for path in saved if f"/{path}".endswith(f"/{first}") or not first]
    starts = [
        each for each in starts if prefix is None or saved[each + first].startswith(prefix) or each.startswith(prefix)
    ]
    fitting = [each for each in starts if not _misfit(stop, saved, each, own)]
    if word == "model":  # An optimizer's moments have the paths and the shapes of the weights.
        kinds = {each.name: each.kind for each in stop.contents.catalog}
        fitting = [each for each in fitting if any(kinds.get(saved[each + path]) == "weight" for path in own)]
    if not fitting:
        reason = (
            _misfit(stop, saved, min(starts, key=len), own) if starts else f"the stop holds nothing like its {first}"
        )
        raise ValueError(f"the {word} does not fit the saved one: {reason or 'it has none of the saved weights'}")
    if len(fitting) > 1:
        raise ValueError(f"several saved {word}s fit this one, so pass one as prefix: {', '.join(map(repr, fitting))}")
    new = {path: array_like(leaf, stop.read(saved[fitting[0] + path])) for path, leaf in own.items()}
    return jax.tree.structure(tree).unflatten([new.get(named(path), leaf) for path, leaf in leaves])


def _is_static(leaf: Any, path: tuple[str, ...]) -> bool:
    """Equinox keeps Python numbers among a model's leaves. Flax's `TrainState` begins its count with one."""
    return isinstance(leaf, int | float) and path[-1:] != ("step",)


def _misfit(stop: StoredStop, saved: Mapping[str, str], start: str, own: Mapping[str, Any]) -> str:
    for path, leaf in own.items():
        if (name := saved.get(start + path)) is None:
            return f"the stop does not hold its {path}"
        kind, stored = jax.typeof(leaf), stop.tensors[name]
        if not is_key(kind.dtype) and (kind.dtype.name, kind.shape) != (stored.dtype, stored.shape):
            found = f"{kind.dtype} {list(kind.shape)}"
            return f"its {path} is {found}, but the saved {name} is {stored.dtype} {list(stored.shape)}"
    return ""
