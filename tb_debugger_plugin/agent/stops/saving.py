"""Gathering all that a stop holds, to be written as a saved stop."""

import os
import shutil
import socket
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from ...saved import writing
from ...saved.format import FORMAT, Contents, Header, StoredTensor, checksum, encode
from ...saved.writing import Draft
from ...schema import messages
from ...schema.control import Stop
from ...schema.moment import Moment
from ...tensors import limits
from ...tensors.limits import MIB
from ...tensors.names import COMPUTED
from .. import sources
from ..console import warn
from ..contract import Restorable
from ..demand_keeper import DemandKeeper
from ..faults import report
from ..faults.diagnosis import Fault
from ..launch_facts import versions
from ..program import Program
from ..spill import Spilled
from ..uplink.publisher import Publisher
from ..values import Value
from ..variables.saving import stored_frames
from .stop_values import Shown, StopValues

_GRADIENT_BYTES = 1024 * MIB  # This bounds the weights' gradients. Activations are bounded as they are captured.
_SUMMARIZED_BYTES = 256 * MIB  # The smallest tensors, up to this much in all, are saved with their statistics.
_PROGRESS_SECONDS = 2
_UNSAVED = ("saving", "collective_timeout")  # These notices hold only while the program runs.
_DEFAULT_FOLDER = "tb-debugger-stops"
_DERIVED_BYTES = 128 * MIB
_OTHER_FILES_BYTES = 4 * MIB  # On a full disk, this is left for the catalog, the sources and the variables.


@dataclass(eq=False)
class Saver:
    """Saves a stop. It reads each tensor where it lives, so the model is never copied whole."""

    _program: Program
    _demands: DemandKeeper

    def serve(self, stop: Stop, fault: Fault | None, values: StopValues, request: messages.Save) -> str:
        """Answer the Save button."""
        offered = request.folder if request.host == socket.gethostname() else ""
        folder = self._program.setup.options.save or Path(offered or _DEFAULT_FOLDER).absolute()
        try:
            return str(self.save(stop, fault, values, folder, is_automatic=False))
        except OSError as error:
            raise ValueError(failure(folder, error)) from None

    def save(self, stop: Stop, fault: Fault | None, values: StopValues, folder: Path, is_automatic: bool) -> Path:
        program, adapters = self._program, Restorable.among(self._program.adapters)
        derived = {name: item for name, item in values.shown.items() if item.capture and item.capture.is_derived}
        shown, notices = _within_budget({name: item for name, item in values.shown.items() if name not in derived})
        needed = {*fault.values, *(fault.batch.tensors if fault.batch else ())} if fault else set()
        if left_out := _without_room(shown, needed, folder):
            shown, derived = {name: item for name, item in shown.items() if name not in left_out}, {}
            notices.append(f"The {len(left_out):,} largest of the step's tensors were not saved: the disk is too full.")
        earlier = {name: each for adapter in adapters if fault for name, each in adapter.state_before_step().items()}
        chosen = {name: earlier.get(name, item.value) for name, item in shown.items()}
        has_earlier_weights = any(shown[name].kind == "weight" for name in earlier if name in shown)
        if fault and fault.origin.weights_changed and not has_earlier_weights:
            notices.append("The update itself went wrong, so the weights and the optimizer's state are from after it.")
        program.setup.spill.trim()
        stop = structs.replace(stop, has_gradient=values.has_gradient)
        progress, summarized = _Progress(program.publisher, chosen.values()), _smallest(chosen)
        try:
            with writing.drafting(folder, self._header(stop, fault, is_automatic), progress.report) as draft:
                tensors = [_add(draft, name, shown[name].moment, it, name in summarized) for name, it in chosen.items()]
                extras = _Extras(draft, tensors, stop.moment)
                places = (at for at, line in enumerate(stop.stack) if not line.library or at == stop.own_frame)
                frames = stored_frames({at: values.frames[at] for at in places}, extras.add_variable)
                extras.add_derived(derived)
                generators = fault.batch.generators if fault and fault.batch else {}
                standing = program.publisher.standing()
                contents = Contents(
                    list(program.publisher.catalog.tensors.values()),
                    tensors,
                    [draft.add(name, stop.moment, state) for name, state in generators.items()],
                    self._batch(stop, fault, shown),
                    self._sources(stop),
                    [*(text for key, text in program.publisher.notices().items() if key not in _UNSAVED), *notices],
                    list(self._demands.orders.watches),
                    {key: each for adapter in adapters for key, each in adapter.settings().items()},
                    frames=frames,
                    extra_tensors=extras.tensors,
                    aliases=extras.aliases,
                    timeline=program.timeline.timeline(),
                    findings=list(program.findings.standing.values()),
                    checklist=next((each.checklist for each in standing if type(each) is messages.Checked), None),
                )
                path = draft.finish(contents)
        finally:
            program.publisher.notice("saving", "")
        size = sum(each.stat().st_size for each in path.iterdir())
        warn(f"saved the stop ({_size(size)}) in {path}; see it with `tb-debugger open`.")
        return path

    def _header(self, stop: Stop, fault: Fault | None, is_automatic: bool) -> Header:
        program, job, recent = self._program, self._program.job, self._program.timeline.recent()
        return Header(
            FORMAT,
            stop,
            program.launch,
            time.time(),
            tuple(sys.orig_argv),
            os.getcwd(),
            socket.gethostname(),
            versions(),
            job=job.id if job else None,
            rank=job.rank if job else None,
            ranks=job.size if job else 1,
            is_automatic=is_automatic,
            report=report.as_data(fault.origin, stop, recent) if fault else None,
            recent=recent,
        )

    def _batch(self, stop: Stop, fault: Fault | None, shown: dict[str, Shown]) -> list[str]:
        if fault and fault.batch:
            return [name for name in fault.batch.tensors if name in shown]
        kind_of = self._program.publisher.catalog.kind_of
        now = (name for name, item in shown.items() if item.moment == stop.moment)
        return [name for name in now if kind_of(name) in ("input", "labels")]

    def _sources(self, stop: Stop) -> dict[str, list[str]]:
        """Return the user's files, and those of libraries that the stop's stack and chain lead into."""
        standing = self._program.publisher.standing()
        files = {each.path: each.lines for each in standing if type(each) is messages.SourceFile}
        links = [each.library for each in stop.origin.chain if each.library] if stop.origin else []
        files |= {line.file: sources.lines_of(line.file) for line in (*stop.stack, *links)}
        return {path: lines for path, lines in files.items() if 0 < sum(map(len, lines)) <= limits.SOURCE_FILE_BYTES}


def failure(folder: Path, error: Exception) -> str:
    reason = (error.strerror or error) if isinstance(error, OSError) else repr(error)
    return f"cannot save the stop in {folder}: {reason}"


def _within_budget(shown: dict[str, Shown]) -> tuple[dict[str, Shown], list[str]]:
    """Return what is to be saved, and say what is not. Small gradients come first, so that every layer has some."""
    kept = {name: item for name, item in shown.items() if len(item.value.shape) <= limits.RANK}
    gradients = {name: item.value for name, item in kept.items() if item.kind == "weight_gradient"}
    left_out = gradients.keys() - _smallest(gradients, _GRADIENT_BYTES)
    limit = _size(_GRADIENT_BYTES)
    notice = f"The {len(left_out):,} largest gradients of weights were not saved: the limit is {limit}."
    return {name: item for name, item in kept.items() if name not in left_out}, [notice] if left_out else []


def _without_room(shown: dict[str, Shown], needed: set[str], folder: Path) -> set[str]:
    """Return the tensors that were written out and do not fit a second time, so that they cannot cost the stop."""
    spare = {name: item.value for name, item in shown.items() if isinstance(item.value, Spilled) and name not in needed}
    try:
        disk = shutil.disk_usage(folder)
    except OSError:
        return set()
    room = disk.free - _OTHER_FILES_BYTES - sum(item.value.nbytes for name, item in shown.items() if name not in spare)
    return spare.keys() - _smallest(spare, room) if disk.total else set()


def _add(draft: Draft, name: str, moment: Moment, value: Value, has_summary: bool) -> StoredTensor:
    array, is_copy = value.numpy(), _is_made_anew(value)
    summary = (Value(array) if is_copy else value).summary() if has_summary else None
    return draft.add(name, moment, array, summary, is_copy)


def _is_made_anew(value: Value) -> bool:
    """Return whether its array is read from disk or computed, in memory that the program does not hold anyway."""
    return value.is_lazy or isinstance(value, Spilled)


def _smallest(values: Mapping[str, Value], budget: int = _SUMMARIZED_BYTES) -> set[str]:
    in_order = sorted(values, key=lambda name: values[name].nbytes)
    return {name for name in in_order if (budget := budget - values[name].nbytes) >= 0}


class _Progress:
    """Tells stderr and the tab how far a long save has come."""

    def __init__(self, publisher: Publisher, values: Iterable[Value]) -> None:
        self.total = sum(each.nbytes for each in values)
        self._publisher, self._due = publisher, 0.0

    def report(self, written: int) -> None:
        if written < self.total and time.monotonic() >= self._due:
            self._due = time.monotonic() + _PROGRESS_SECONDS
            share = f"{written / self.total:.0%} of {_size(self.total)}"
            warn(f"saving the stop: {share}")
            self._publisher.notice("saving", f"Saving the stop: {share}.")


def _size(count: int) -> str:
    unit, size = next((each for each in (("GiB", 1024 * MIB), ("MiB", MIB)) if count >= each[1]), ("KiB", 1024))
    return f"{count / size:.1f} {unit}"


class _Extras:
    """The variables and layers' inputs. Most equal a tensor that is saved already, as their checksums tell."""

    def __init__(self, draft: Draft, saved: Iterable[StoredTensor], moment: Moment) -> None:
        self.tensors: list[StoredTensor] = []
        self.aliases: dict[str, str] = {}
        self._draft, self._moment = draft, moment
        self._names = {(each.dtype, each.shape, each.crc32, each.moment): each.name for each in saved}

    def add_variable(self, value: Value) -> str:
        return self._add(f"{COMPUTED}{len(self.tensors)}", value, self._moment)

    def add_derived(self, derived: Mapping[str, Shown]) -> None:
        """Add layers' inputs and attention weights, the latest first, as they are the nearest to the stop."""
        room = _DERIVED_BYTES
        for name, item in derived.items():
            if item.value.nbytes <= room:
                room -= item.value.nbytes
                with suppress(ValueError):  # Attention weights may turn out not to be computable.
                    if (saved_as := self._add(name, item.value, item.moment)) != name:
                        self.aliases[name] = saved_as

    def _add(self, name: str, value: Value, moment: Moment) -> str:
        array = value.numpy()
        key = value.dtype, value.shape, checksum(encode(array)), moment
        if key not in self._names:
            self.tensors.append(self._draft.add(name, moment, array, is_copy=_is_made_anew(value)))
            self._names[key] = name
        return self._names[key]
