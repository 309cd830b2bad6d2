"""One of the examples behind a fault, read out of its batch: as a picture if it is one, and as its values."""

import math

import numpy as np

from ..schema.moment import Moment
from ..tensors import evaluation, pictures
from ..tensors.dtypes import Array, is_text, real
from ..tensors.packing import pack, unpack
from ..tensors.queries import Elements, Locate, Statistics
from . import bodies, inspection
from .commands import Stale
from .debugger import Debugger
from .program import Program
from .store import Sample

_VALUES = 16
_PICTURE_ELEMENTS = 1 << 24
_LABEL_ELEMENTS = 1 << 16
_NONFINITE = {"nan": "NaN", "inf": "+Inf", "-inf": "-Inf"}
_SHORT_LABEL = 4
_LEAST_SIDE = 4
_FLAT_SIDES = {64: 8, 784: 28}  # Digits come as rows of these widths. Other square widths are mostly embeddings.
_OUTLIER = 100  # A pixel that lies this many times the others' range away does not set black or white.


def show(debugger: Debugger, program: Program, asked: bodies.ExampleRequest) -> bodies.ShownExample:
    with debugger.lock:
        stop = program.last_stop
        if stop is None or stop.id != asked.stop:
            raise Stale("the program has moved on from that stop")
        examples = stop.origin.examples if stop.origin else None
        if examples is None or not 0 <= asked.position < len(examples.worst_first):
            raise ValueError(f"this stop names no example number {asked.position}")
        # The program may have gone on since, and the same row of another batch is another example.
        moment, store = Moment(stop.step, stop.batch, examples.part), debugger.store_of(program)
        sample, labels = (
            next((each for each in reversed(store.history(program.id, name)) if each.moment == moment), None)
            for name in (examples.tensor, examples.labels)
        )
    row, axis = examples.worst_first[asked.position].row, examples.axis
    shown = bodies.ShownExample(label=_label(debugger, labels, row) if labels else "")
    if sample is None:
        shown.unavailable = "its batch was not kept" if program.has_waited else "its batch was not sent"
    elif not (0 <= axis < len(sample.shape) and 0 <= row < sample.shape[axis]):
        shown.unavailable = f"{sample.name} has no such row"
    else:
        shown.slicing, shown.shape = f"[{':, ' * axis}{row}]", sample.shape[:axis] + sample.shape[axis + 1 :]
        try:
            _fill(shown, debugger, sample)
        except ValueError as error:
            shown.unavailable = str(error)
    return shown


def _fill(shown: bodies.ShownExample, debugger: Debugger, sample: Sample) -> None:
    size = math.prod(shown.shape)
    if sample.dtype != "string":
        shown.summary = inspection.ask(debugger, sample, shown.slicing, Statistics()).summary
        shown.first_bad = inspection.ask(debugger, sample, shown.slicing, Locate("nonfinite")).index
    if shown.first_bad:
        place = int(np.ravel_multi_index(shown.first_bad, shown.shape))
        shown.start = max(0, min(place - _VALUES // 4, size - _VALUES))
    if packed := inspection.ask(debugger, sample, shown.slicing, Elements(shown.start, shown.start + _VALUES)).array:
        run = unpack(packed)
        texts = (evaluation.show(run[place, ...]) for place in range(run.size))
        shown.values = tuple(_NONFINITE.get(text, text) for text in texts)
    shown.sample = sample.id
    if size <= _PICTURE_ELEMENTS and is_picture(shown.shape, sample.dtype):
        shown.picture = picture_of(inspection.read(debugger, sample, shown.slicing, size))


def _label(debugger: Debugger, labels: Sample, row: int) -> str:
    """Return a row's label as text. A long one, such as a sentence's next tokens or a mask, is left to the viewer."""
    try:
        label = inspection.read(debugger, labels, f"[{row}]", _LABEL_ELEMENTS).squeeze()
    except (ValueError, IndexError):
        return ""
    if label.ndim == 1 and label.size > 2 and not is_text(label):
        hot = np.flatnonzero(real(label))
        if hot.size == 1 and label[hot[0]] == 1:
            return f"{hot[0]} (one-hot)"
    return evaluation.show(label) if 0 < label.size <= _SHORT_LABEL else ""


def is_picture(shape: tuple[int, ...], dtype: str) -> bool:
    """Return whether an example is an image. Whole numbers without channels are tokens; a long strip is features."""
    sides = [size for size in shape if size != 1]
    if dtype == "string" or dtype.startswith("complex"):
        return False
    if len(sides) == 3:
        return sides.count(3) == 1 and 3 in (sides[0], sides[2]) and min(sides) == 3
    if "float" not in dtype and dtype != "uint8":
        return False
    if len(sides) == 2:
        return min(sides) >= _LEAST_SIDE and (len(shape) > 2 or max(sides) <= 2 * min(sides))
    return len(sides) == 1 and sides[0] in _FLAT_SIDES


def picture_of(example: Array) -> bodies.ExamplePicture:
    """Return an example as an image. Its own range runs from black to white, which also undoes a normalisation."""
    planes = example.squeeze()
    if planes.ndim == 1:
        planes = planes.reshape(_FLAT_SIDES[planes.size], -1)
    if planes.ndim == 2:
        planes = planes[None]
    elif planes.shape[2] == 3:
        planes = np.moveaxis(planes, -1, 0)
    _, height, width = planes.shape
    cells = pictures.shrink("tiles", planes, show_all=False).peaks
    return bodies.ExamplePicture(pack(cells), height, width, *_black_and_white(cells))


def _black_and_white(cells: Array) -> tuple[float, float]:
    finite = cells[np.isfinite(cells)].astype(np.float64)
    if not finite.size:
        return 0.0, 1.0
    low, high = np.percentile(finite, [5, 95], method="nearest")
    reach = _OUTLIER * (high - low)
    usual = finite[(finite >= low - reach) & (finite <= high + reach)] if reach else finite
    return float(usual.min()), float(usual.max())
