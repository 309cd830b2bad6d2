"""The format of a run recording, which docs/reference/file-formats.md describes.

Later releases must open what this one wrote. So a field keeps its name and its meaning, and a new one has a default.
Any other change, here or in what `digests` keeps of a tensor, needs a new `RUN_FORMAT` and a migration.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from ..schema.catalog import Line
from .format import StoredTensor

RUN_FORMAT = 1
RUN_HEADER_FILE = "run.json"

Role: TypeAlias = Literal[
    "weight",  # As a step begins.
    "buffer",
    "input",
    "labels",
    "output",  # Of a layer, or a tensor of `tbdbg.watch`.
    "loss",
    "output_gradient",
    "weight_gradient",
    "updated_weight",
    "updated_buffer",
]


class Digest(Struct, frozen=True, omit_defaults=True):
    """All that is kept of one value. Values that are bit-identical share one."""

    dtype: str
    shape: tuple[int, ...]
    norm: float = 0.0  # Like `largest`, of all the finite elements.
    largest: float = 0.0
    nonfinite: int = 0  # So many elements are NaN or Inf.
    nonfinite_crc32: int = 0  # Of their places and their kinds.
    sample: StoredTensor | None = None  # Strings have none.
    sums: StoredTensor | None = None  # Only a tensor that is larger than its sample has these.


class Entry(Struct, frozen=True, omit_defaults=True):
    """One named tensor at one moment. Within a pass, its role and its name identify it."""

    role: Role
    name: str
    fingerprint: str  # The key of its digest.
    op: str = ""  # The layer's type.
    layer: str = ""  # A weight belongs to this layer.
    line: Line | None = None  # The innermost line of the user's.
    library_line: Line | None = None  # The most telling line of a library beneath that.
    is_container: bool = False  # The layer has called other layers.
    is_tracked: bool = False  # PyTorch's autograd had a node for it.
    given: str = ""  # The fingerprint of the layer's first argument.
    weights: tuple[str, ...] = ()  # The layer's output was computed from these.
    generator: int = 0  # A checksum of the state of the framework's global random generators, if it has any.


class RecordedStep(Struct, omit_defaults=True):
    """One step. A weight or a buffer is listed only where its value is new."""

    number: int
    start: list[Entry]
    passes: list[list[Entry]]  # Each runs from the inputs to the weights that were updated from its gradients.
    program_step: int | None = None  # The framework's own count, where that differs.
    optimizer_norm: float = 0.0  # Of the optimizers' running averages ahead of the update, all together.
    is_cut: bool = False  # The program failed, or the budget ran out, before the step's end.


class RunContents(Struct, frozen=True):
    """A run recording's `contents.json`."""

    steps: list[RecordedStep]
    digests: dict[str, Digest]
    sources: dict[str, list[str]]  # The user's files, with the script first.
    library_sources: dict[str, list[str]] = {}  # Entries have lines in these.
    file_sizes: list[int] = []


class RunHeader(Struct, frozen=True):
    """The contents of `run.json`: all that it takes to list a recording."""

    format: int
    time: float  # When it was finished, in seconds since 1970.
    command: tuple[str, ...]  # The script or `-m` and the module, with its arguments.
    first_step: int
    steps: int
    directory: str = ""  # The program's working directory as it began.
    versions: dict[str, str] = {}
    rank: int | None = None
    notices: tuple[str, ...] = ()  # They say what was not recorded, or did not run as it does without the debugger.
    contents_crc32: int = 0
