"""Gathering all that a stop holds, to be written as a saved stop."""

import os
import socket
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from ...saved import writing
from ...saved.format import FORMAT, Contents, Header
from ...schema import messages
from ...schema.control import Stop
from ...tensors import limits
from ...tensors.limits import MIB
from .. import sources
from ..console import warn
from ..contract import Restorable
from ..demands import Demands
from ..faults import report
from ..faults.diagnosis import Fault
from ..launches import versions
from ..program import Program
from ..uplink.publisher import Publisher
from ..values import Value
from ..variables.reading import FrameVariables
from ..variables.saving import stored_frames
from .extras import Extras
from .stop_values import Shown, StopValues

_GRADIENT_BYTES = 1024 * MIB  # This bounds the weights' gradients. Activations are bounded as they are captured.
_SUMMARIZED_BYTES = 256 * MIB  # The smallest tensors, up to this much in all, are saved with their statistics.
_PROGRESS_SECONDS = 2
_DEFAULT_FOLDER = "tb-debugger-stops"


class Saver:
    """Saves a stop. It reads each tensor where it lives, so the model is never copied whole."""

    def __init__(self, program: Program, demands: Demands) -> None:
        self._program = program
        self._demands = demands

    def serve(self, stop: Stop, fault: Fault | None, values: StopValues, request: messages.Save) -> str:
        """Answer the Save button."""
        offered = request.folder if request.host == socket.gethostname() else ""
        folder = self._program.setup.options.save or Path(offered or _DEFAULT_FOLDER).absolute()
        try:
            return str(self.save(stop, fault, values, folder, is_automatic=False))
        except OSError as error:
            raise ValueError(failure(folder, error)) from None

    def save(self, stop: Stop, fault: Fault | None, values: StopValues, folder: Path, is_automatic: bool) -> Path:
        program = self._program
        derived = {name: item for name, item in values.shown.items() if item.capture and item.capture.is_derived}
        shown, notices = _within_budget({name: item for name, item in values.shown.items() if name not in derived})
        earlier = {
            name: each
            for adapter in Restorable.among(program.adapters)
            if fault
            for name, each in adapter.state_before_step().items()
        }
        chosen = {name: earlier.get(name, item.value) for name, item in shown.items()}
        if (
            fault
            and fault.origin.weights_changed
            and not any(shown[name].kind == "weight" for name in earlier if name in shown)
        ):
            notices.append("The update itself went wrong, so the weights and the optimizer's state are from after it.")
        progress, summarized = _Progress(program.publisher, chosen.values()), _smallest(chosen)
        try:
            with writing.drafting(folder, progress.report) as draft:
                tensors = [
                    draft.add(name, shown[name].moment, value.numpy(), value.summary() if name in summarized else None)
                    for name, value in chosen.items()
                ]
                extras = Extras(draft, tensors, stop.moment)
                frames = stored_frames(_users_frames(stop, values), extras.add_variable)
                extras.add_derived(derived)
                generators = fault.batch.generators if fault and fault.batch else {}
                contents = Contents(
                    list(program.publisher.catalog.tensors.values()),
                    tensors,
                    [draft.add(name, stop.moment, state) for name, state in generators.items()],
                    self._batch(stop, fault, shown),
                    self._sources(stop),
                    [*self._notices(), *notices],
                    list(self._demands.orders.watches),
                    {
                        key: each
                        for adapter in Restorable.among(program.adapters)
                        for key, each in adapter.settings().items()
                    },
                    frames=frames,
                    extra_tensors=extras.tensors,
                    aliases=extras.aliases,
                    timeline=program.timeline.timeline(),
                )
                path = draft.finish(self._header(stop, fault, is_automatic), contents)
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
        return [
            name for name, item in shown.items() if kind_of(name) in ("input", "labels") and item.moment == stop.moment
        ]

    def _sources(self, stop: Stop) -> dict[str, list[str]]:
        """Return the user's files, and those of libraries that the stop's stack and chain lead into."""
        files = {
            each.path: each.lines for each in self._program.publisher.standing() if type(each) is messages.SourceFile
        }
        links = [each.library for each in stop.origin.chain if each.library] if stop.origin else []
        files |= {line.file: sources.lines_of(line.file) for line in (*stop.stack, *links)}
        return {path: lines for path, lines in files.items() if 0 < sum(map(len, lines)) <= limits.SOURCE_FILE_BYTES}

    def _notices(self) -> list[str]:
        notices = (each for each in self._program.publisher.standing() if type(each) is messages.Notice)
        return [each.text for each in notices if each.text and each.key not in ("saving", "collective_timeout")]


def _users_frames(stop: Stop, values: StopValues) -> dict[int, FrameVariables]:
    return {at: each for at, each in enumerate(values.frames) if not stop.stack[at].library or at == stop.own_frame}


def failure(folder: Path, error: Exception) -> str:
    reason = (error.strerror or error) if isinstance(error, OSError) else repr(error)
    return f"cannot save the stop in {folder}: {reason}"


def _within_budget(shown: dict[str, Shown]) -> tuple[dict[str, Shown], list[str]]:
    """Return what is to be saved, and say what is not. Small gradients come first, so that every layer has some."""
    kept = {name: item for name, item in shown.items() if len(item.value.shape) <= limits.RANK}
    gradients = {name: item.value for name, item in kept.items() if item.kind == "weight_gradient"}
    left_out = gradients.keys() - _smallest(gradients, _GRADIENT_BYTES)
    notice = (
        f"The {len(left_out):,} largest gradients of weights were not saved: the limit is {_size(_GRADIENT_BYTES)}."
    )
    return {name: item for name, item in kept.items() if name not in left_out}, [notice] if left_out else []


def _smallest(values: dict[str, Value], budget: int = _SUMMARIZED_BYTES) -> set[str]:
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
