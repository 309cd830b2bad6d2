"""What `tf.train.Checkpoint.restore` has matched.

It restores a variable only once that is made, so all that can be told at once is whether the outermost names match.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, Load
from ...common.loads import line_of_load
from ...common.patches import Patches

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_COUNTER = "save_counter"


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
    view = tf.train.TrackableView
    roots = view.children(checkpoint)
    roots |= view.children(roots.pop("root")) if "root" in roots else {}
    keys, places = [key for key in keys if key != _COUNTER], {}
    queue, seen = [(name, each) for name, each in roots.items() if name != _COUNTER], set()
    found = {key.partition("/")[0] for key in keys}
    for name, each in queue:
        children = {} if isinstance(each, tf.Variable) or id(each) in seen else view.children(each)
        if isinstance(each, tf.Variable) or (name in roots and not children):
            places[name] = id(each)
        seen.add(id(each))
        queue += [(f"{name}/{key}", child) for key, child in children.items()]
    matched = {name: each for name, each in places.items() if name.partition("/")[0] in found}
    missing = {name: each for name, each in places.items() if each not in matched.values()}
    return Load(matched, missing, [key for key in keys if key.partition("/")[0] not in roots], line_of_load("restore"))
