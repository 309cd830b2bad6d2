"""The catalog of a program's tensors: their names, kinds and source lines."""

import itertools
import re
from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct, structs

from ..tensors import limits
from ..tensors.pictures import Layout

Kind: TypeAlias = Literal[
    "input",
    "labels",
    "activation",
    "gradient",  # Of an activation.
    "weight",
    "weight_gradient",
    "buffer",
    "optimizer",
    "loss",
    "watch",
    "point",  # A place to stop at that has no value.
    "attention",  # The weights of an attention, as [example, head, query, key].
    "layer_input",  # What a layer was given first. It is never listed, but its name can be resolved.
    "op",  # Any other op of a stock-client graph.
    "origin",  # An input or the output of the op where a NaN was born.
    "array",  # Handed to Beholder.
    "frame",  # Handed to Beholder.
]

# These repeat what other tensors hold. A condition on all tensors leaves them out, and they have their own budget.
DERIVED_KINDS = ("attention", "layer_input")

LABELS = "labels"
INPUT_SUFFIX = ".input"
STEP_START = "step.start"
BEFORE_UPDATE = "optimizer.before_step"
AFTER_UPDATE = "optimizer.after_step"
MADE_HERE = "(the layer was made here)"  # A stack that ends with the line which made a layer has this as its function.

NOT_ALL_LISTED = (
    f"Some tensors are not listed: the limits are {limits.TENSORS_PER_PROGRAM:,} tensors "
    f"and {limits.NAME_LENGTH:,} characters in a name."
)

_CALL_NUMBER = re.compile(r"@\d+")


class Line(Struct, frozen=True, gc=False):
    """One frame of a call stack."""

    file: str
    line: int
    function: str = ""
    library: bool = False


class TensorInfo(Struct, frozen=True):
    """The description of a tensor, apart from its values."""

    name: str
    kind: Kind
    op: str = ""  # The op's or the layer's type.
    dtype: str = ""
    shape: tuple[int, ...] | None = None  # -1 for a size that is not known yet.
    inputs: tuple[str, ...] = ()  # The tensors that this one is computed from.
    stack: tuple[Line, ...] = ()  # Outermost frame first.
    device: str = ""
    layout: Layout = "unknown"
    node: str = ""  # The op's name in TensorBoard's Graphs tab, where that differs.
    batch_axis: int | None = None  # The layer's own word on where the batch is. `axes` works it out for the others.
    transposed: tuple[str, ...] = ()  # Those of `inputs` whose axes were reordered on the way here.
    is_container: bool = False  # The layer that gave it has called other layers.
    same_as: str = ""  # A container has only handed on this tensor, which a layer inside it gave.

    def of_gradient(self) -> "TensorInfo":
        """Describe the gradient of this activation."""
        same_as = self.same_as and f"{self.same_as}.grad"
        name = f"{self.name}.grad"
        return structs.replace(self, name=name, kind="gradient", inputs=(), transposed=(), node="", same_as=same_as)


def user_line(stack: Iterable[Line]) -> Line | None:
    """Return the innermost frame in the user's own code."""
    return next((line for line in reversed(tuple(stack)) if not line.library), None)


def library_line(stack: Iterable[Line]) -> Line | None:
    """Return the line inside a library that says most about an op, of those that the user's own line led to.

    That is the innermost one of a library such as Transformers, or else of a framework's layers and losses.
    """
    beneath = list(itertools.takewhile(lambda line: line.library, reversed(tuple(stack))))
    telling = [line for line in beneath if not _PLUMBING.search(line.file.replace("\\", "/"))]
    return min(telling, key=is_frameworks, default=None)


def is_frameworks(line: Line) -> bool:
    return bool(_FRAMEWORK.search(line.file.replace("\\", "/")))


def is_traced(stack: Iterable[Line]) -> bool:
    """Return whether the stack leads into a `tf.function` or a `jax.jit`."""
    return any("polymorphic_function" in line.file or line.file.endswith("pjit.py") for line in stack)


def is_worth_entering(path: str, function: str) -> bool:
    """Return whether Step into enters this function: not in Python's library, nor in a framework outside its layers."""
    path = path.replace("\\", "/")
    return not _PLUMBING.search(path) and (function in ("forward", "call") or not _FRAMEWORK.search(path))


def first_call(name: str) -> str:
    """Return the name without its call number: `fc@2.grad`, of a step's second call of `fc`, gives `fc.grad`."""
    return _CALL_NUMBER.sub("", name) if "@" in name else name


def short_name(name: str) -> str:
    """Return the name without the model's, which Keras may put first: `dense/kernel` for `sequential/dense/kernel`."""
    return name.partition("/")[2]


class Catalog:
    """A program's tensors in execution order, which can also be found by their short names."""

    def __init__(self) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self.version = 0
        self.overflowed = False
        self._by_short_name: dict[str, str] = {}

    def add(self, info: TensorInfo, keeps_place: bool = False) -> bool:
        """Return whether that changed anything. A first shape means that a tensor has run, and moves it to the end."""
        known = self.tensors.get(info.name)
        if known == info:
            return False
        full = known is None and len(self.tensors) >= limits.TENSORS_PER_PROGRAM
        if full or len(info.name) > limits.NAME_LENGTH:
            self.overflowed = True
            return False
        if known and known.shape is None and info.shape is not None and not keeps_place:
            del self.tensors[info.name]
        self.tensors[info.name] = info
        self._by_short_name.setdefault(short_name(info.name), info.name)
        self.version += 1
        return True

    def kind_of(self, name: str) -> Kind | None:
        info = self.tensors.get(name)
        return info.kind if info else "layer_input" if name.endswith(INPUT_SUFFIX) else None

    def resolve(self, name: str) -> str | None:
        if (listed := self._listed(name)) or not name.endswith(INPUT_SUFFIX):
            return listed
        layer = self._listed(name.removesuffix(INPUT_SUFFIX))
        return layer + INPUT_SUFFIX if layer and self.kind_of(layer) == "activation" else None

    def _listed(self, name: str) -> str | None:
        name = name if name in self.tensors else name.removesuffix(":0")
        return name if name in self.tensors else self._by_short_name.get(name) if name else None


def is_library(path: str) -> bool:
    """Return whether a file is a library's, by its path alone, because the file may be on another machine."""
    return "/site-packages/" in path or bool(_LIBRARY.search(path.replace("\\", "/")))


_FRAMEWORK = re.compile(r"-packages/(torch|keras|tensorflow|flax|equinox|optax)/")
_PLUMBING = re.compile(
    r"-packages/(torch/(_|autograd/|amp/|utils/|overrides|functional|nn/(functional|modules/(module|container)))"
    r"|jax/|flax/(core/|linen/(module|transforms)|nnx/(transforms/|module|pytreelib))|equinox/_"
    r"|keras/src/(backend/(?!\w+/trainer)|ops/|utils/|layers/layer|models/))|/tensorflow/python/|__autograph_|^<"
    r"|/(lib(64)?/python[\d.]+|Lib)/(?!site-packages|dist-packages)"
)
_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python\d[\d.]*/|/Lib/|/tensorflow/python/|^<frozen "
    r"|/tb_debugger_plugin/(adapters|agent|launch|api|cli)\b|/bin/tb-debugger$|/__autograph_generated_file"
)
