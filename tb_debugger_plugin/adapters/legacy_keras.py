"""Telling when a program uses tf_keras, the Keras 2 that TensorFlow still offers.

That it has been imported says little: Transformers and TensorFlow Hub import it in programs that never use it.
"""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from .common.identity import existing
from .common.patches import Patches

MODULE = "tf_keras"
_BASE_CLASSES = attrgetter("layers.Layer", "optimizers.Optimizer", "optimizers.legacy.Optimizer")


def on_first_use(patches: Patches, callback: Callable[[], None]) -> None:
    """Call back once one of its layers or optimizers is made, and at once if there is one or if we cannot tell."""
    try:
        kinds: tuple[type, ...] = _BASE_CLASSES(sys.modules[MODULE])
    except AttributeError:
        kinds = ()
    if not kinds or any(map(existing, kinds)):
        callback()
        return

    def made(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        patches.undo()
        callback()
        original(*args, **kwargs)

    for kind in kinds:
        patches.wrap(kind, "__init__", made)
