"""Seeing the lines that `rewriting` cannot, before Python 3.12: those of running frames, and those stepped to.

A thread has only one trace function. So while ours is on, it hands every event on to that of pdb or coverage, and
`sys.settrace` and `sys.gettrace` act on theirs.
"""

import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType
from typing import Any, TypeAlias

from .places import Files, Lines, OnStatement, file_of, nested_in, starts_in, statement_at, still_ahead
from .rewriting import Rewriter, hooked_lines, unhooked_in

_Trace: TypeAlias = Callable[..., Any]
_set_trace, _get_trace = sys.settrace, sys.gettrace


class _Thread(threading.local):
    is_traced = False
    other: _Trace | None = None  # The trace function that the program has set.
    wanted: object = None  # The thread's frames were last looked over for this.
    frames: Sequence[FrameType] = ()  # These are running, and need to be traced.
    may_rest = False  # No other frame does.
    is_resting = False


class _FrameTrace:
    """A stand-in for a frame's own trace function."""

    def __init__(self, tracer: "Tracer", other: _Trace | None) -> None:
        self.tracer, self.other = tracer, other

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        self.tracer.see(frame, event)
        if self.other:
            other = self.tracer.thread.other
            self.other = self.other(frame, event, argument) or self.other
            if other and not self.tracer.thread.other:  # pdb takes the frames' trace functions with it as it leaves.
                self.other = None
                self.tracer.adopt(frame)


class Tracer:
    """The counterpart of `monitoring.Monitor`, which traces only the threads that call `watch`."""

    def __init__(self, on_statement: OnStatement, entry_points: Callable[[], Iterable[tuple[type, str]]]) -> None:
        self.thread = _Thread()
        self._on_statement, self._entry_points = on_statement, entry_points
        self._rewriter = Rewriter(on_statement)
        self._lines: Lines = {}
        self._stepped: Sequence[FrameType] = ()
        self._files: Files | None = None
        self._originals: list[tuple[Any, str, Any, Any]] = []

    def watch(self, lines: Lines, frames: Sequence[FrameType], files: Files | None) -> None:
        thread = self.thread
        if lines != self._lines or (thread.wanted is None and thread.is_traced):
            self._rewriter.rewrite(lines)
        self._lines, self._stepped, self._files = lines, frames, files
        if thread.wanted != (wanted := (lines, frames, files)):
            self._look_over_frames()
            thread.wanted = wanted
        elif thread.is_resting:
            return
        is_needed = bool(thread.frames) or not thread.may_rest
        if is_needed and _get_trace() != self._call:  # An exception in a trace function also turns it off.
            thread.other = _get_trace()
            self._patch()
            self.adopt(sys._getframe())
            _set_trace(self._call)
            thread.is_traced, thread.is_resting = True, False
        elif is_needed and thread.wanted is wanted:
            self.adopt(sys._getframe())
        elif thread.is_traced and not is_needed:
            self._leave()

    def loading(self, code: CodeType) -> CodeType:
        return self._rewriter.loading(code)

    def close(self) -> None:
        self.watch({}, (), None)
        self._rewriter.close()

    def abandon(self) -> None:
        """Forget the rewritten functions in a forked child, where a search would copy all the parent's pages."""
        self._lines = {}

    def _look_over_frames(self) -> None:
        """Trace the running frames that need it. One may be about to define a function from unrewritten code."""
        thread, lines = self.thread, self._lines
        frames, thread.may_rest = list(self._stepped), self._rewriter.is_complete and not self._files
        for frame, _ in traceback.walk_stack(sys._getframe()) if lines else ():
            code = frame.f_code
            if not any(unhooked_in(each, lines) for each in nested_in(code)):
                continue
            ahead, starts = still_ahead(frame), starts_in(code)
            defined = (inner for each in ahead if isinstance(each.argval, CodeType) for inner in nested_in(each.argval))
            defines = any(unhooked_in(each, lines) for each in defined)
            marked = lines[file_of(code.co_filename)] - hooked_lines(code)
            if defines or any(starts.get(each.offset) in marked for each in ahead):
                frames.append(frame)
            thread.may_rest &= not defines
        thread.frames = frames

    def _is_wanted(self, frame: FrameType) -> bool:
        return frame in self.thread.frames or (self._files is not None and self._files(frame.f_code.co_filename))

    def adopt(self, innermost: FrameType) -> None:
        for frame, _ in traceback.walk_stack(innermost):
            is_wanted = frame.f_trace or self._is_wanted(frame)
            if is_wanted and not isinstance(frame.f_trace, _FrameTrace):
                frame.f_trace = _FrameTrace(self, frame.f_trace)

    def _call(self, frame: FrameType, event: str, argument: Any) -> _Trace | None:
        thread, own = self.thread, None
        if other := thread.other:
            own = other(frame, event, argument)
            _set_trace(self._call)  # Coverage's puts itself back in place whenever it is called.
        if thread.may_rest:
            is_wanted = frame in thread.frames  # A generator is called again each time that it goes on.
        else:
            is_wanted = self._is_wanted(frame) or unhooked_in(frame.f_code, self._lines)
        return _FrameTrace(self, own) if is_wanted else own

    def see(self, frame: FrameType, event: str) -> None:
        thread = self.thread
        if not thread.is_traced:
            return
        if event == "line" and (line := statement_at(frame)) and line not in hooked_lines(frame.f_code):
            self._on_statement(frame, line)
        elif event == "return" and frame in thread.frames and not self._stepped:
            thread.wanted = None  # The next `watch` may find that nothing needs tracing any more.

    def _leave(self) -> None:
        thread = self.thread
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if isinstance(trace := frame.f_trace, _FrameTrace):
                frame.f_trace = trace.other
        if _get_trace() == self._call:
            _set_trace(thread.other)
        thread.is_traced, thread.other = False, None
        while self._originals:
            owner, name, original, replacement = self._originals.pop()
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

    def _patch(self) -> None:
        if self._originals:
            return
        points = self._entry_points()
        owners = {(next(each for each in kind.__mro__ if name in vars(each)), name) for kind, name in points}
        resting = [(owner, name, self._resting(vars(owner)[name])) for owner, name in owners]
        for owner, name, replacement in [(sys, "settrace", self._set), (sys, "gettrace", self._get), *resting]:
            self._originals.append((owner, name, vars(owner)[name], replacement))
            setattr(owner, name, replacement)

    def _set(self, function: _Trace | None) -> None:
        if not self.thread.is_traced:
            _set_trace(function)
            return
        self.adopt(sys._getframe())
        _set_trace(self._call)
        self.thread.other = function  # It comes last, so that pdb does not stop in here.

    def _get(self) -> _Trace | None:
        return self.thread.other if self.thread.is_traced else _get_trace()

    def _resting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an entry point so that tracing is off beneath it, since all the breakpoints in there call the hook."""
        thread = self.thread

        @functools.wraps(original)
        def rest(*args: Any, **kwargs: Any) -> Any:
            if not (thread.is_traced and thread.may_rest and _get_trace() and thread.other is None):
                return original(*args, **kwargs)
            _set_trace(None)
            thread.is_resting = True
            try:
                return original(*args, **kwargs)
            finally:
                thread.is_resting = False
                if thread.is_traced:
                    _set_trace(self._call)

        vars(rest)["autograph_info__"] = None  # Or TensorFlow's AutoGraph would rewrite it.
        return rest
