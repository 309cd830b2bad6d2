"""Values in the forms that the classic routes give them."""

import base64
import binascii
import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ..engine.colours import colour
from ..engine.pauses import Pause
from ..engine.store import UNINITIALIZED, UNSUPPORTED
from ..schema.watch_keys import watch_of_name
from ..tensors.dtypes import TENSORFLOW_TYPES, Array, computable, is_text, real
from ..tensors.pictures import finite_range
from ..tensors.summary import Summary

_STRING_BYTES = 40
_TYPE_NUMBERS = {name: number for number, name in TENSORFLOW_TYPES.items()}


def message(pause: Pause) -> dict[str, object]:
    tensor = pause.tensor
    if tensor is None:
        return {"type": "meta", "timestamp": pause.time, "data": {"run_key": pause.run_key}}
    node, slot, debug_op = watch_of_name(tensor.name)
    data = {
        "device_name": tensor.device,
        "node_name": node,
        "maybe_base_expanded_node_name": f"{node}/({node.rpartition('/')[2]})" if tensor.is_scope else node,
        "output_slot": slot,
        "debug_op": debug_op,
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "values": None if tensor.small_value is None else listed(tensor.small_value),
    }
    for marker in (UNINITIALIZED, UNSUPPORTED):
        if tensor.dtype.startswith(marker):
            data |= {"dtype": marker, "shape": marker, "values": "N/A"}
    return {"type": "tensor", "timestamp": pause.time, "data": data}


def listed(array: Array) -> object:
    if is_text(array):
        return _plain(array.tolist())
    array = computable(array)
    items = array.tolist()
    return items if array.dtype.kind != "c" and np.isfinite(array).all() else _plain(items)


def _plain(item: object) -> object:
    """Spell out what JSON lacks: bytes, complex numbers and non-finite ones."""
    match item:
        case list():
            return [_plain(each) for each in item]
        case bytes():
            text = binascii.b2a_qp(item[:_STRING_BYTES], istext=False).replace(b"=\n", b"").decode()
            cut = len(item) > _STRING_BYTES
            return f"{text} (length-{len(item)} truncated at {_STRING_BYTES} bytes)" if cut else text
        case complex():
            return str(item)
        case float() if not math.isfinite(item):
            return "NaN" if math.isnan(item) else "Infinity" if item > 0 else "-Infinity"
    return item


def pill(dtype: str, shape: Sequence[int], summary: Summary) -> object:
    s = summary
    spread = [math.inf, -math.inf, math.nan, math.nan] if s.min is None else [s.min, s.max, s.mean, s.variance]
    counts = [s.size, s.nan, s.neg_inf, s.negative, s.zero, s.positive, s.pos_inf]
    return _plain([int(dtype != UNINITIALIZED), *counts, *spread, _TYPE_NUMBERS.get(dtype, -1), len(shape), *shape])


def pictures(values: list[Array | None]) -> object:
    """Return a list of one PNG; or, for several time indices, just the PNG of them stacked."""
    kept = [real(value) for value in values if value is not None]
    if not kept:
        return values
    several = len(values) > 1
    if any(value.ndim > 2 or not value.size or (value.ndim < 2 and not several) for value in kept):
        raise ValueError(f"an image needs a 2-D slice with elements, not one of shape {list(kept[0].shape)}")
    stacked = np.vstack(kept)
    buffer = io.BytesIO()
    Image.fromarray(colour(stacked, "grey", *finite_range(stacked))).save(buffer, "PNG")
    png = base64.b64encode(buffer.getvalue()).decode()
    return png if several else [png]
