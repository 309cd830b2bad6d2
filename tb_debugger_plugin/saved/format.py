"""The format of a saved stop, which docs/reference/file-formats.md describes.

Later releases must open what this one wrote. So here, and in the structs of `schema` that these hold, a field keeps
its name and its meaning, and a new one has a default. Any other change needs a new `FORMAT` and a migration.
"""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from ..schema.catalog import TensorInfo
from ..schema.control import Stop
from ..schema.health import Checklist, Finding
from ..schema.messages import Launch
from ..schema.moment import Moment
from ..schema.origin import RecentStep
from ..schema.text import printable
from ..schema.timeline import Timeline
from ..schema.variables import Variable
from ..tensors.dtypes import Array, dtype_named, is_text
from ..tensors.summary import Summary

FORMAT = 1
FOLDER_PREFIX = "stop-"
HEADER_FILE, CONTENTS_FILE = "stop.json", "contents.json"

# Every release of safetensors takes these from NumPy and gives them back. Any other dtype is stored as bytes.
_NATIVE = re.compile(r"bool|u?int(8|16|32|64)|bfloat16|float(16|32|64)")
_LENGTH = np.dtype("<i8")


class Header(Struct, frozen=True):
    """The contents of `stop.json`: all that it takes to list a stop and to say why the program stopped."""

    format: int
    stop: Stop
    launch: Launch
    time: float  # When it was saved, in seconds since 1970.
    command: tuple[str, ...] = ()
    directory: str = ""  # The program's working directory.
    host: str = ""
    versions: dict[str, str] = {}
    job: str | None = None  # The parts of one stop have the same job and step.
    rank: int | None = None
    ranks: int = 1
    is_automatic: bool = True  # A fault has saved it, not the Save button.
    report: dict[str, Any] | None = None  # Only a fault has one.
    recent: tuple[RecentStep, ...] = ()
    contents_crc32: int = 0


class StoredTensor(Struct, frozen=True):
    """The place of one value on disk. Its name is also its key in that safetensors file, but see `key_of`."""

    name: str
    moment: Moment
    dtype: str
    shape: tuple[int, ...]
    file: int
    crc32: int
    summary: Summary | None = None  # Only small tensors have one.


class StoredVariable(Struct, frozen=True, omit_defaults=True):
    """A variable, with as many of its parts as were saved."""

    variable: Variable
    tensor: str = ""  # Its numbers are those of the stored tensor with this name.
    literal: str = ""  # A number or a string is written as Python would.
    parts: "list[StoredVariable]" = []


class StoredFrame(Struct, frozen=True):
    """The variables of one of the user's frames."""

    variables: list[StoredVariable]
    total: int = 0
    note: str = ""


class Contents(Struct, frozen=True):
    """A saved stop's `contents.json`."""

    catalog: list[TensorInfo]
    tensors: list[StoredTensor]
    generators: list[StoredTensor] = []
    batch: list[str] = []  # The tensors that the pass was given.
    sources: dict[str, list[str]] = {}
    notices: list[str] = []
    watches: list[str] = []
    settings: dict[str, Any] = {}  # Each adapter keeps here what restoring needs besides tensors.
    file_sizes: list[int] = []
    frames: dict[int, StoredFrame] = {}  # The key is a place in the stop's stack.
    # Only for the tab: the tensors that variables hold, layers' inputs and attention weights.
    extra_tensors: list[StoredTensor] = []
    aliases: dict[str, str] = {}  # A layer's input that equals a stored tensor has that one's name here.
    timeline: Timeline | None = None
    findings: list[Finding] = []
    checklist: Checklist | None = None


def tensor_file(number: int) -> str:
    return f"tensors-{number:05}.safetensors"


def key_of(name: str) -> str:
    """Return a tensor's key in its file. safetensors keeps one key for itself."""
    return f"{name}." if name == "__metadata__" else printable(name)


def encode(array: Array) -> Array:
    """Return the array as safetensors can hold it. Strings become their lengths as int64, and then their bytes."""
    if is_text(array):
        lengths = np.array([len(each) for each in array.flat], _LENGTH)
        return np.frombuffer(lengths.tobytes() + b"".join(array.flat), np.uint8)
    array = np.require(array, requirements="C")
    return array if _NATIVE.fullmatch(array.dtype.name) else _bytes_of(array)


def file_of(stored: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    """Yield the parts of a safetensors file. The library's own writer renames a temporary file, and may copy it all."""
    keys = sorted(stored, key=lambda key: -stored[key].itemsize)  # Each then starts at a multiple of its own size.
    entries, start = {}, 0
    for key in keys:
        array = stored[key]
        dtype = array.dtype.name.replace("uint", "u").replace("int", "i").replace("float", "f").upper()
        entries[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, start := start + array.nbytes]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH.itemsize)
    yield len(header).to_bytes(_LENGTH.itemsize, "little") + header
    yield from (_bytes_of(stored[key]).data for key in keys)


def decode(stored: Array, dtype: str, shape: tuple[int, ...]) -> Array:
    if dtype != "string":
        return stored.view(dtype_named(dtype)).reshape(shape)
    start = int(np.prod(shape)) * _LENGTH.itemsize
    ends = (start + stored[:start].view(_LENGTH).cumsum()).tolist()
    items = [stored[begin:end].tobytes() for begin, end in zip([start, *ends], ends, strict=False)]
    return np.array(items, dtype=object).reshape(shape)


def checksum(stored: Array) -> int:
    return zlib.crc32(_bytes_of(stored).data)


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
