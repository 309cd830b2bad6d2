"""Breakpoints on lines, and Step over, into and out."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from ...schema.catalog import Line, is_worth_entering
from ...schema.control import LINE_STEPS, Breakpoint, Plan, Stop
from ...schema.moment import Moment
from ..contract import MarkedLines, NamesLayers, ReadsVariables
from ..demand_keeper import DemandKeeper
from ..notebooks import cell_name
from ..program import Program
from ..stacks import can_step_from_here, frames_from, is_own, is_users, line_at
from ..stops.run_control import RunControl
from ..values import Value
from ..variables.frames import Frame, live_frame, results_frame
from ..variables.reading import FrameVariables
from .moments import LineMoments
from .monitoring import Monitor
from .places import Files, Lines, file_of, statements_of
from .tracing import Tracer

_LINES = str(Path(__file__).resolve().parent) + os.sep
_AGENT = str(Path(__file__).resolve().parents[1]) + os.sep


class _Step(NamedTuple):
    """A step by line. It ends at the next statement of one of the `frames`, or with `enters` of one they call."""

    plan: Plan
    thread: int
    frames: tuple[FrameType, ...]
    enters: bool
    path: str  # It began in this file, where every function is worth entering.
    cell: str  # A notebook runs each of this cell's statements in a frame of its own.
    # A library may run for long without coming back to the `frames`, as `fit` does after a callback. So Step over also
    # ends in the user's next function that the library calls, and any step once it has trained as far as `limit`.
    stack: tuple[FrameType, ...]  # Innermost first.
    start: int  # The frame that is stepped through has this place in it.
    limit: int

    def library_running(self, frame: FrameType) -> int | None:
        """Return the place in `stack` of the frame that has led to this one, if that is a library's."""
        caller = next((each for each, _ in traceback.walk_stack(frame) if each in self.stack), None)
        if caller is None or caller in self.frames or (place := self.stack.index(caller)) == self.start:
            return None
        return place


class LineControl:
    """The agent's `contract.LineEvents`. New orders take effect only when a thread of the program calls `follow`."""

    def __init__(self, program: Program, demands: DemandKeeper, control: RunControl, moments: LineMoments) -> None:
        self._moments = moments
        self._demands = demands
        self._control = control
        self._marked: MarkedLines = frozenset()
        self._program = program
        self._watcher: Monitor | Tracer | None = None
        self._obeyed: tuple[Breakpoint, ...] = ()
        self._points: dict[tuple[str, int], list[Breakpoint]] = {}
        self._lines: Lines = {}
        self._step: _Step | None = None

    def follow(self) -> None:
        decider = self._demands.current.decider
        if not (decider.follows_lines or self._watcher):
            return
        if decider.on_lines != self._obeyed:
            self._index(decider.on_lines)
        if self._step and self._step.plan != decider.plan:
            self._step = None
        if self._watcher is None:
            has_monitoring = hasattr(sys, "monitoring")
            self._watcher = Monitor(self._reached) if has_monitoring else Tracer(self._reached, self._entry_points)
        step = self._step
        self._watcher.watch(self._lines, step.frames if step else (), _files_entered(step) if step else None)

    def boundary_crossed(self) -> None:
        self.follow()
        step, program = self._step, self._program
        if step and (number := program.steps.moment.step) >= step.limit:
            frames = frames_from(step.thread)
            if frames and step.library_running(frames[-1][0]) is not None:
                with program.lock:
                    self._control.stop_stepping(
                        f"Stopped at step {number}, as the library has trained on without returning"
                    )

    def marked_lines(self) -> MarkedLines:
        self.follow()
        return self._marked

    def _index(self, points: tuple[Breakpoint, ...]) -> None:
        indexed: dict[tuple[str, int], list[Breakpoint]] = {}
        for point in points:
            if line := statements_of(point.file).stopping_line(point.line):
                indexed.setdefault((point.file, line), []).append(point)
        self._obeyed, self._points = points, indexed
        self._lines = {file: frozenset(line for other, line in indexed if other == file) for file, _ in indexed}
        self._marked = frozenset(
            (file, line, first if first in lines else line)
            for file, lines in self._lines.items()
            for line, first in statements_of(file).first_line.items()
            if first in lines or line in lines
        )

    def _entry_points(self) -> Iterator[tuple[type, str]]:
        for adapter in NamesLayers.among(self._program.adapters):
            yield from adapter.entry_points()

    def loading(self, code: CodeType) -> CodeType:
        """Return the code to run in place of a module's own, which is about to run."""
        with self._program.error_boundary:
            if self._watcher and file_of(code.co_filename) in self._lines:
                return self._watcher.loading(code)
        return code

    def released(self, plan: Plan, stop: Stop) -> None:
        """Begin the step by line that the plan asks for, as the program goes on from a stop on this thread."""
        self._step = None
        if plan.mode in LINE_STEPS and stop.can_step:
            frames = [frame for frame, _ in reversed(frames_from(threading.get_ident()))]  # The innermost comes first.
            start = 0 if stop.reason == "line" else next(at for at, each in enumerate(frames) if is_users(_path(each)))
            path = _path(frames[start])
            outer = [each for each in frames[start + 1 :] if _is_worth_stopping_in(each, path)]
            ends_in = (*[frames[start]] * (plan.mode != "step_out"), *outer)
            cell = _path(frames[-1]) if cell_name(_path(frames[-1])) else ""
            thread, limit = threading.get_ident(), self._program.steps.between_batches.step + 1
            self._step = _Step(plan, thread, ends_in, plan.mode == "step_into", path, cell, tuple(frames), start, limit)
        self.follow()

    def program_ended(self) -> None:
        """Give up a step by line, which has no line left to end at once the script or the cell is over."""
        self._step = None
        self.follow()

    def close(self) -> None:
        watcher, self._watcher, self._step, self._points = self._watcher, None, None, {}
        if watcher:
            watcher.close()

    def abandon(self) -> None:
        if self._watcher:
            self._watcher.abandon()

    def traced_line_ran(self, stack: tuple[Line, ...], results: Mapping[str, Value]) -> None:
        points, frame = self._points.get((stack[-1].file, stack[-1].line), ()), results_frame(results)
        with self._program.lock:
            if text := self._reason_to_stop(points, frame, moment := self._moments.here()):
                self._control.stop_at_traced_line(text, stack, frame, moment)

    def _reached(self, frame: FrameType, line: int) -> None:
        program, step, place = self._program, self._step, (file_of(_path(frame)), line)
        ends_step = step is not None and _ends_at(step, frame)
        if not (place in self._points or ends_step) or program.error_boundary.is_entered or self._is_debuggers(frame):
            return
        with program.error_boundary, program.lock:
            if not all(adapter.runs_eagerly() for adapter in ReadsVariables.among(program.adapters)):
                return
            if self._demands.current.decider.on_lines != self._obeyed:  # The breakpoint may have been removed since.
                self.follow()
            moment = self._moments.here(is_before_statement=True)
            text = self._reason_to_stop(self._points.get(place, ()), live_frame(frame), moment)
            if text := text or f"Stepped to a line of {frame.f_code.co_name}" * ends_step:
                self._control.stop_at_line(text, line_at(_path(frame), line, frame.f_code.co_name), moment)

    def _reason_to_stop(self, points: Sequence[Breakpoint], frame: Frame, moment: Moment) -> str:
        """Print the log points, and return the text of the breakpoint that stops the program, if one does."""
        program, variables = self._program, FrameVariables(frame, self._program.adapters, shadows=True)
        decision = self._demands.current.decider.at_line(points, moment, self._control.operands, variables)
        for text in decision.logs:
            program.publisher.log(moment, text)
        return decision.text if decision.reason else ""

    def _is_debuggers(self, frame: FrameType) -> bool:
        """Return whether the frame runs for the debugger, which uses the same libraries, also on its own threads."""
        paths = [_path(each) for each, _ in traceback.walk_stack(frame)]
        if is_own(paths[0]) or any(path.startswith(_AGENT) and not path.startswith(_LINES) for path in paths):
            return True
        return threading.get_ident() != self._program.training_thread and not any(map(is_users, paths))


def _path(frame: FrameType) -> str:
    return frame.f_code.co_filename


def _ends_at(step: _Step, frame: FrameType) -> bool:
    if frame in step.frames or (_path(frame) == step.cell and frame.f_code.co_name == "<module>"):
        return True
    if threading.get_ident() != step.thread:
        return False
    if step.enters:
        return _is_worth_stopping_in(frame, step.path) and can_step_from_here()
    return step.plan.mode == "step_over" and is_users(_path(frame)) and (step.library_running(frame) or 0) > step.start


def _files_entered(step: _Step) -> Files | None:
    """Return the test for the files in which a step may end outside its own frames."""
    if step.enters or step.cell:
        return bool
    is_called_by_library = any(each not in step.frames for each in step.stack[step.start + 1 :])
    return is_users if is_called_by_library and step.plan.mode == "step_over" else None


def _is_worth_stopping_in(frame: FrameType, stepped_path: str) -> bool:
    path = _path(frame)
    is_wanted = path == stepped_path or is_users(path) or is_worth_entering(path, frame.f_code.co_name)
    return is_wanted and not is_own(path)
