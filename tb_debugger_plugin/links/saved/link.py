"""The link to one saved stop. It tells the engine what a paused program would, and answers from the disk."""

import ast
import math
import shlex
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from ...engine import bodies, intake
from ...engine.debugger import Debugger
from ...engine.link import Capabilities, Client, Link
from ...engine.program import Program
from ...saved.folder import Unreadable
from ...saved.format import Contents, StoredTensor
from ...saved.reading import StoredStop
from ...schema import messages
from ...schema.control import Orders
from ...schema.text import printable
from ...schema.timeline import Timeline
from ...schema.value_report import Report
from ...schema.variables import Listing
from ...tensors import evaluation, expressions, limits
from ...tensors.dtypes import Array, dtype_named, name_of, size_in_bytes
from ...tensors.libraries import Library, OperandInfo
from ...tensors.limits import MIB
from ...tensors.names import COMPUTED
from ...tensors.packing import pack_in_place
from ...tensors.queries import Answer, Query, answer
from . import variables

_CACHED_BYTES = 64 * MIB  # The tensors read last stay in memory up to this much.
_COPIED_BYTES = (
    2048 * MIB
)  # Each larger one is mapped from a copy on disk. The last two stay, and more up to this much.
_RECENT_STEPS = 1_000
_READ_ONLY = "A saved stop can only be read."


class SavedLink(Link):
    """The `Link` of a saved stop. A handle is a place in the stop's list of tensors."""

    client: Client = "saved"
    capabilities = Capabilities(is_saved=True, has_layers=True, has_variables=True, why_not_editable=_READ_ONLY)

    def __init__(self, debugger: Debugger, stop_id: str, stored: StoredStop) -> None:
        """Hand the stop to the engine. What is whole of a damaged one is shown, and `problem` says what is not."""
        self.problem = ""
        self._stored, self._contents = stored, Contents([], [])
        self._tensors: list[StoredTensor] = []
        self._cache: OrderedDict[str, Array] = OrderedDict()
        self._copies: OrderedDict[str, Array] = OrderedDict()
        self._reading = threading.Lock()
        try:
            self._contents = stored.contents
            self._tensors = [*stored.tensors.values(), *self._contents.extra_tensors][: limits.TENSORS_PER_PROGRAM]
            stored.check_files()
        except Unreadable as error:
            self.problem = printable(error)
        self._handles = {each.name: handle for handle, each in enumerate(self._tensors)}
        self.program = Program(stop_id, stored.header.launch, self.client, self.capabilities, self)
        self.program.rank = stored.header.rank
        self.program.watches = self._contents.watches[: limits.WATCHES]
        self.program.framework = _framework(stored.header.versions, self._contents.settings)
        for message in self._messages():
            intake.receive(debugger, self.program, message)

    def _messages(self) -> Iterator[messages.Event]:
        contents = self._contents
        for number, text in enumerate([self.problem[:1].upper() + self.problem[1:], *contents.notices]):
            yield messages.Notice(f"saved {number}", text)
        yield messages.Tensors(contents.catalog)
        yield messages.Charted(contents.timeline or Timeline(recent=self._stored.header.recent[-_RECENT_STEPS:]))
        yield from map(messages.Found, contents.findings)
        if contents.checklist:
            yield messages.Checked(contents.checklist)
        for path, lines in contents.sources.items():
            yield messages.SourceFile(path, lines)
        own = {name: name for name in self._handles if not name.startswith(COMPUTED)}
        for name, saved_as in (own | contents.aliases).items():
            if saved_as in self._handles:
                yield messages.Reported(self._report(name, saved_as))
        path = printable(self._stored.path)
        stop = structs.replace(self._stored.header.stop, editable=(), refusals={}, can_step=False, saved=path)
        yield messages.Stopped(stop, tuple(range(len(self._tensors))))

    def _report(self, name: str, saved_as: str) -> Report:
        each = self._tensors[handle := self._handles[saved_as]]
        return Report(name, each.moment, each.dtype, each.shape, each.summary, handle=handle)

    def about(self) -> bodies.About:
        header = self._stored.header
        return bodies.About(
            path=printable(self._stored.path),
            time=header.time,
            command=shlex.join(header.command),
            directory=header.directory,
            host=header.host,
            versions=header.versions,
            recent=header.recent[-_RECENT_STEPS:],
            values=len(self._contents.tensors),
            bytes=sum(self._contents.file_sizes),
        )

    def ask(self, stop: int, handle: int, slicing: str, query: Query, earlier: int | None = None) -> Answer:
        return answer(self._array(handle), slicing, query, None if earlier is None else self._array(earlier))

    def evaluate(
        self, stop: int, python: str, operands: list[int | Array], infos: list[OperandInfo], keeps: bool
    ) -> Report | str:
        parsed = expressions.parse_placeholders(python)
        arrays = [self._array(each) if isinstance(each, int) else each for each in operands]
        _refuse_if_too_large(parsed, arrays)
        result = evaluation.evaluate_with(parsed, arrays, infos, self.program.step)
        if keeps and result.nbytes > _CACHED_BYTES:
            raise ValueError(f"the result is over {_CACHED_BYTES // MIB} MiB: slice it first")
        return self._computed("", result) if keeps else evaluation.show(result)

    def _computed(self, name: str, array: Array) -> Report:
        return Report(name, self.program.moment, name_of(array), array.shape, value=pack_in_place(array))

    def list_variables(self, stop: int, frame: int, path: str, start: int) -> Listing:
        return variables.listing(self._contents.frames.get(frame), path, start)

    def read_variable(self, stop: int, frame: int, path: str) -> Report | None:
        if (found := variables.find(self._contents.frames.get(frame), path)) is None:
            return None
        reached, value, info = found
        name = COMPUTED + reached
        if isinstance(value, str) and value not in self._handles:
            raise ValueError(f"the numbers of {reached} are missing from this saved stop")
        if value is None:
            return Report(name, self.program.moment, "", (), info=info)
        return structs.replace(
            self._report(name, value) if isinstance(value, str) else self._computed(name, value), info=info
        )

    def _array(self, handle: int) -> Array:
        tensor = self._tensors[handle]
        name = tensor.name
        size = 0 if tensor.dtype == "string" else math.prod(tensor.shape) * dtype_named(tensor.dtype).itemsize
        read, kept, room, fewest = self._stored.read, self._cache, _CACHED_BYTES, 0
        if size > _CACHED_BYTES:
            read, kept, room, fewest = self._stored.mapped, self._copies, _COPIED_BYTES, 2
        with self._reading:
            try:
                array = kept[name] = kept.pop(name) if name in kept else read(name)
            except Unreadable as error:
                raise ValueError(printable(error)) from None
            while len(kept) > fewest and sum(map(size_in_bytes, kept.values())) > room:
                kept.popitem(last=False)
            return array

    def send(self, orders: Orders) -> None:
        """Do nothing: there is no program to follow them."""

    def resume(self, stop: int, orders: Orders, let_through: bool) -> None:
        raise ValueError(_READ_ONLY)


def _framework(versions: dict[str, str], settings: dict[str, Any]) -> Library | None:
    """Return the framework whose model was saved. Others may have been imported too, as TensorFlow imports JAX."""
    of_torch = settings.get("torch")
    has_state: dict[Library, object] = {
        "torch": isinstance(of_torch, dict) and any(map(of_torch.get, ("models", "optimizers", "failed_pass"))),
        "jax": "jax.state" in settings,
        "tensorflow": "tensorflow.modules" in settings or ("keras.models" in settings and "tensorflow" in versions),
    }
    imported: Iterator[Library] = (each for each in ("torch", "tensorflow", "jax") if each in versions)
    return next((name for name, has in has_state.items() if has), None) or next(imported, None)


def _refuse_if_too_large(expression: expressions.Expression, arrays: list[Array]) -> None:
    """Refuse a huge operand that is used whole: that may copy it, as `std` does, and as anything does to bfloat16."""
    nodes = list(ast.walk(expression.tree))
    in_part = {node.value for node in nodes if isinstance(node, ast.Subscript | ast.Attribute)}
    whole = {node.id for node in nodes if isinstance(node, ast.Name) and node not in in_part}
    for place, array in enumerate(arrays):
        if f"_{place}" in whole and array.size > limits.EXPRESSION_ELEMENTS:
            raise ValueError(f"a tensor has over {limits.EXPRESSION_ELEMENTS:,} elements: slice it first")
