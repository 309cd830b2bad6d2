"""What `tf.train.Checkpoint.restore` has matched.

It restores a variable only once that is made, so all that can be told at once is whether the outermost names match.
"""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, Load
from ...common.loads import line_of_load
from ...common.patches import Patches

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_OWN = ("save_counter", "root", "_root")  # These are a `Checkpoint`'s own.


def watch_restores(agent: Agent, patches: Patches) -> None:
    def restore(original: Callable[..., Any], checkpoint: Any, save_path: Any, *args: Any, **kwargs: Any) -> Any:
        status = original(checkpoint, save_path, *args, **kwargs)
        with agent.attempt("look at a checkpoint's keys"):
            if save_path and tf.executing_eagerly():
                agent.health.data.checkpoint_loaded(True, lambda: _described(checkpoint, str(save_path)))
        return status

    patches.wrap(tf.train.Checkpoint, "restore", restore)


def _described(checkpoint: Any, path: str) -> Load:
    try:
        keys = [key.removesuffix(_VALUE) for key, _ in tf.train.list_variables(path) if key.endswith(_VALUE)]
    except (tf.errors.OpError, ValueError):  # It is a SavedModel's folder.
        keys = []
    children = tf.train.TrackableView.children
    named = {name: each for name, each in children(checkpoint).items() if name not in _OWN}
    roots = children(checkpoint.root) | named if getattr(checkpoint, "root", None) is not None else named
    places = dict(_variables_of(roots))
    # An object whose variables are still to be made stands for them.
    places |= {name: id(named[name]) for name in named.keys() - set(map(_outermost, places))}
    keys = [key for key in keys if key not in _OWN]
    matched = {key: places.get(key, key) for key in keys if _outermost(key) in roots}
    found = set(map(_outermost, matched))
    missing = {name: each for name, each in places.items() if _outermost(name) not in found}
    return Load(matched, missing, [key for key in keys if key not in matched], line_of_load("restore"))


def _variables_of(roots: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Yield each variable's shortest path, which a checkpoint has as its key, and its id."""
    queue, seen = list(roots.items()), {}
    for name, each in queue:
        if id(each) not in seen:
            seen[id(each)] = each
            if hasattr(type(each), "assign"):
                yield name, id(each)
            else:
                queue += [(f"{name}/{key}", child) for key, child in tf.train.TrackableView.children(each).items()]


def _outermost(key: str) -> str:
    return key.partition("/")[0]
