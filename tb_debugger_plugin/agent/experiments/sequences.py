"""Finding the sequences in a pass's data: those whose next position is the label, and those with masked padding."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...tensors.dtypes import Array
from .dataflow import Node, Tensor, behind
from .runs import Edit
from .trials import Trials

_FEWEST_MATCHES = 6


class Sequences(NamedTuple):
    """An input of a model, with an axis that is taken for its positions."""

    node: Node
    tensor: Tensor
    array: Array
    axis: int

    @property
    def length(self) -> int:
        return int(self.array.shape[self.axis])

    @property
    def content(self) -> Array:
        """It as [row, position, feature]."""
        return _by_position(self.array, self.axis)

    def edit(self, where: Array, pool: Array | None = None) -> Edit:
        """Fill these of its [row, position] with what stands at others, which are drawn from the `pool`."""
        array, content = self.array.copy(), self.content
        drawn = content.reshape(-1, content.shape[2]) if pool is None else content[pool]
        edited = content.copy()
        for seed in range(3):  # A draw may bring the same token again.
            same = where & (edited == content).all(2)
            edited[same] = np.random.default_rng(seed).choice(drawn, same.sum())
        view = _moved(array, self.axis)
        view[...] = edited.reshape(view.shape)
        return Edit(entry=(self.node, self.tensor, array))


def predicted(trials: Trials) -> tuple[Sequences, Array, list[Tensor]] | None:
    """Return the input whose next position is the label, its trained [row, position] but the last, and the labels.

    Of several it is the last, since a decoder comes after an encoder that may be given the same text.
    """
    labels = [(each, form) for each in trials.flow.labels if each in trials.real for form in _forms(trials.real[each])]
    for sequences in reversed(list(_inputs(trials))):
        for array in (each for each in _forms(sequences.array) if sequences.axis < each.ndim):
            found = ((tensor, _next_positions(array, sequences.axis, form)) for tensor, form in labels)
            if matches := {tensor: each for tensor, each in found if each is not None}:
                return sequences, np.logical_and.reduce([*matches.values()]), list(matches)
    return None


def padded(trials: Trials) -> list[tuple[Sequences, Array]]:
    """Return the inputs that a mask or their lengths call padded, each with its padded [row, position].

    A mask that only the loss is given does not count. One that nothing uses does, since that is a common mistake.
    """
    flow, found = trials.flow, dict[bytes, tuple[Sequences, Array]]()
    inputs = behind([each for _, each in flow.entries])  # These may be made of a mask, or only look like one.
    used = [each for each in flow.of_models if each not in inputs]
    of_models, of_loss, idle, of_inputs = (
        [trials.real[each] for each in tensors if each.is_data and each in trials.real]
        for tensors in (used, flow.labels, flow.idle_masks, inputs)
    )
    for sequences in _inputs(trials):
        unused = [] if _filled(sequences, of_loss) else [*trials.rows, *idle]
        uneven = [each for each in _filled(sequences, of_inputs) if not _is_uniform(each)]
        if marked := _filled(sequences, [*of_models, *unused]) or uneven:
            found.setdefault(marked[0].tobytes(), (sequences, marked[0]))
    # Where the padding holds anything at all, only its shape says which input a mask is for.
    fitting = [] if found else [(it, each) for it in _inputs(trials) for each in _past_lengths(it, of_models)[:1]]
    return fitting if len(fitting) == 1 else list(found.values())


def _inputs(trials: Trials) -> Iterator[Sequences]:
    for node, tensor in trials.flow.entries:
        if (array := trials.real.get(tensor)) is not None and array.dtype.kind not in "OSU":
            yield from (Sequences(node, tensor, array, axis) for axis, size in enumerate(array.shape[:3]) if size > 1)


def _moved(array: Array, axis: int) -> Array:
    """Return a view with the rows first, and then the positions. A single sequence is one row."""
    return np.moveaxis(array, axis, 1) if array.ndim > 1 else array[None]


def _by_position(array: Array, axis: int) -> Array:
    moved = _moved(array, axis)
    return moved.reshape(*moved.shape[:2], -1)


def _forms(array: Array) -> list[Array]:
    """Return it, and its classes if it is one-hot or, as an index with a column for each axis, is zeros besides."""
    if array.ndim > 1 and array.dtype.kind in "iu" and not array[..., 1:].any():
        return [array, array[..., 0]]
    is_one_hot = array.ndim > 1 and array.shape[-1] > 1 and array.dtype.kind not in "OSU" and array.size
    is_one_hot = is_one_hot and np.count_nonzero(array) * array.shape[-1] == array.size and (array.max(-1) == 1).all()
    return [array, array.argmax(-1)] if is_one_hot else [array]


def _next_positions(array: Array, axis: int, labels: Array) -> Array | None:
    """Return where the labels are the input's next position, if they are that wherever they are not ignored."""
    length, content = array.shape[axis], _by_position(array, axis)
    if labels.dtype.kind in "OSUb" or labels.size not in (array.size, array.size // length * (length - 1)):
        return None
    shape = (*array.shape[:axis], -1, *array.shape[axis + 1 :])
    layouts = [_by_position(labels.reshape(shape), axis), labels.reshape(len(content), -1, content.shape[2])]
    for targets in (each[:, : length - 1] for each in layouts):
        matches = (targets == content[:, 1:]).all(2)
        # A repeated token is its own successor, and an ignored label is negative or the padding's id.
        is_ignored = (targets <= 0).all(2) & ~matches & (targets.max() > 1)
        is_new = (content[:, 1:] != content[:, :-1]).any(2)
        if _mostly(matches[is_new & ~is_ignored], len(content)) and _mostly(matches[~is_ignored], len(content)):
            return np.asarray(matches)
    return None


def _mostly(matches: Array, rows: int) -> bool:
    """Return whether they are no chance. A padded row's last label has no input after it."""
    return bool(matches.sum() >= max(_FEWEST_MATCHES, 0.9 * (len(matches) - rows), 0.7 * len(matches)))


def _filled(sequences: Sequences, masks: list[Array]) -> list[Array]:
    """Return the ends that these mark, and in which all positions hold the same."""
    content = sequences.content
    return [it for it in _ends(sequences, masks) if _is_uniform(content[it]) and not _is_uniform(content[~it])]


def _past_lengths(sequences: Sequences, masks: list[Array]) -> list[Array]:
    """Return the ends that these mark in all but the longest rows, whatever stands there."""
    masks = [each for each in masks if each.squeeze().ndim > 1]  # Other integers than lengths may be of their size.
    return [it for it in _ends(sequences, masks) if not (it.any(1).all() or it.all(1).any())]


def _is_uniform(vectors: Array) -> bool:
    return bool((vectors == vectors[0]).all())


def _ends(sequences: Sequences, masks: list[Array]) -> Iterator[Array]:
    """Yield each [row, position] that a mask or lengths mark, if it lies at the same end of every row."""
    for marked in (it for each in masks for it in _readings(each.squeeze(), *sequences.content.shape[:2])):
        steps = np.diff(marked.astype(np.int8))
        if marked.sum() > 1 and steps.any() and ((steps >= 0).all() or (steps <= 0).all()):
            yield marked


def _readings(mask: Array, rows: int, length: int) -> Iterator[Array]:
    if mask.shape == (rows,) and mask.dtype.kind in "iu" and 0 < mask.min() <= mask.max() <= length:
        yield np.arange(length) >= mask[:, None]
    for each in (mask, mask.T):
        if each.shape == (rows, length) and each.dtype.kind not in "OSU" and len(values := np.unique(each)) == 2:
            yield from (each == value for value in values)
