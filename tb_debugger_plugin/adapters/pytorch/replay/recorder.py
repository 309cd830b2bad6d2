"""The recorder is a function mode that is on between a step's modules, and off inside them.

A call becomes an entry if it is a module's, or if it continues from an entry or a weight. The few other ops, which
prepare data or change weights by hand, could not be run again later. So the tracer watches those as they run.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ....agent.contract import Agent
from ....agent.stacks import raw_stack
from .. import private
from ..origins.checks import Checks
from ..origins.finder import OriginFinder
from ..origins.tracer import Tracer
from .entries import Entry, Made, Role, tensors_in
from .function_kinds import FunctionKind, classify
from .recording import Recording
from .surroundings import Notes, Surroundings

_LONGEST_INDEX = 8  # A longer list that does not start with a tensor is taken to hold numbers.
_PLAIN_SURROUNDINGS = Surroundings(False, None), Surroundings(True, None)
_HOOKS = ("register_hook", "retain_grad")


class _Thread(threading.local):
    depth = 0  # The mode is off while this is above 0.
    is_on = False
    is_loading = False


class Recorder(private.FunctionMode):  # type: ignore[misc]
    """It records one thread's step. As a context manager, it stays off for the length of a block."""

    def __init__(
        self, agent: Agent, recording: Recording, checks: Checks, tracer: Tracer, finder: OriginFinder
    ) -> None:
        super().__init__()
        self.is_armed = False
        self.is_updating = False
        self.owner: int | None = threading.get_ident()
        self.running: Entry | None = None
        self.observer: Callable[[Entry, Any, Any], None] | None = None  # Health sees each call's arguments and result.
        self._agent, self._recording, self._checks, self._tracer = agent, recording, checks, tracer
        self._finder = finder
        self._notes, self._thread = Notes(), _Thread()
        private.keep_from_compiler(Recorder.__torch_function__)

    def pause(self) -> None:
        thread = self._thread
        thread.depth += 1
        if thread.is_on and thread.depth == 1:
            thread.is_on = False
            if private.function_modes() != 1:
                private.set_function_mode(self, False)
            elif (top := private.pop_function_mode()) is not self:
                private.push_function_mode(top)

    def resume(self, *_: object) -> None:
        thread = self._thread
        thread.depth -= 1
        if self.is_armed and not (thread.depth or self.is_updating) and self.owner == threading.get_ident():
            thread.is_on = True
            private.set_function_mode(self, True) if private.function_modes() else private.push_function_mode(self)

    __enter__, __exit__ = pause, resume

    def sync(self) -> None:
        """Turns the mode on or off for this thread, unless a block or a call is in progress."""
        self.pause()
        self.resume()

    def claim(self) -> None:
        """This thread trains, so it is the one to record, unless it only serves a call of the present one."""
        if self.running is None:
            self.owner = threading.get_ident()

    @property
    def is_loading(self) -> bool:
        return self._thread.is_loading

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A data set's transforms may be modules, and are no part of the step."""
        with self:
            self._thread.is_loading = True
            try:
                yield
            finally:
                self._thread.is_loading = False

    @property
    def is_at_top(self) -> bool:
        """Says whether a call that is made now is to become an entry."""
        if not self.is_armed or self.running or self.is_updating or self._finder.replay or private.blind:
            return False
        return self.owner == threading.get_ident() and not self._thread.is_loading

    def call(
        self,
        name: str,
        role: Role,
        function: Any,
        run: Callable[..., Any],
        args: Any,
        kwargs: Any,
        *,
        draws: bool = False,
        module: Any = None,
        input_name: str = "",
    ) -> Any:
        """Gives `run(*args, **kwargs)`, and records that a replay is to call `function`. The mode must be off."""
        recording, is_call = self._recording, role == "call"
        try:
            # Bytes count only when a module is called, so that a step with one large batch is not checked twice.
            if (is_call and recording.held_bytes > recording.most_bytes) or len(
                recording.entries
            ) > recording.most_entries:
                self._checks.make_room()
            if is_call or draws or private.is_any_autocast_on():
                surroundings = self._notes.take(module, is_call, draws)
            else:
                surroundings = _PLAIN_SURROUNDINGS[torch.is_grad_enabled()]
            entry = Entry(name, role, function, raw_stack(skip=2), self._agent.moment, surroundings)
            entry.needs_gradients = role in ("backward", "gradients")
            entry.input_name = input_name
            recording.begin(entry, args, kwargs)
        except Exception:  # Entering the boundary only on an error saves two calls.
            with self._agent.error_boundary:
                raise
            return run(*args, **kwargs)
        self.running, result = entry, None
        try:
            result = run(*args, **kwargs)
        except BaseException:
            entry.has_raised = True
            raise
        finally:
            self.running = None
            try:
                recording.end(entry, result)
                if self.observer:
                    self.observer(entry, args, result)
            except Exception:
                with self._agent.error_boundary:
                    raise
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_dynamo_compiling() or private.compiler_callback() is not None:
            return function(*args, **kwargs)
        if (kind := classify(function)).role == "query" or not (self.is_at_top and private.is_plain_forward()):
            return function(*args, **kwargs)
        thread = self._thread
        thread.depth += 1  # PyTorch has taken the mode off, and puts it back itself.
        try:
            if kind.role == "op":
                return self._op(kind, function, args, kwargs)
            return self._other(kind, function, args, kwargs)
        finally:
            thread.depth -= 1

    def _op(self, kind: FunctionKind, function: Any, args: Any, kwargs: Any) -> Any:
        recording, continues, is_differentiable = self._recording, False, False
        if kind.is_mode_sensitive and "out" not in kwargs:
            run = partial(self._tracer.run_untraced, kind.name, function)
            return self.call(kind.name, "op", function, run, args, kwargs)
        if args and type(first := recording.known.get(id(args[0]))) is Made and first.tensor() is args[0]:
            continues = True
        for tensor in () if continues else _tensors_among((*args, *kwargs.values())):
            continues |= recording.made(tensor) is not None
            is_differentiable |= tensor.requires_grad
        if continues and not (kind.writes or kind.is_test or "out" in kwargs or "inplace" in kwargs):
            return self.call(kind.name, "op", function, function, args, kwargs, draws=kind.draws)
        is_differentiable &= torch.is_grad_enabled() and kind.name not in ("data", "detach", *_HOOKS)
        is_recorded = continues or is_differentiable or kind.is_test or kind.is_mode_sensitive
        targets = _targets(kind, args, kwargs) if kind.writes or kwargs else ()
        # A write to a weight, as in initializing or updating it by hand, must not be done a second time.
        if targets and kind.name != "requires_grad_" and any(each.requires_grad and each.is_leaf for each in targets):
            is_recorded = False
        if is_recorded:
            return self._record_op(kind, function, args, kwargs, targets)
        with self._agent.error_boundary:
            if kind.name == "one_hot" and args:
                recording.classes.append(args[0])
            for tensor in targets:
                recording.before_write(tensor, is_recorded=False)
                self._tracer.provenance.written(tensor)
        return self._tracer.watch(function, args, kwargs, kind.only_moves)

    def _record_op(self, kind: FunctionKind, function: Any, args: Any, kwargs: Any, targets: Sequence[Any]) -> Any:
        recording, writes_outside = self._recording, False

        def write(*args: Any, **kwargs: Any) -> Any:
            """It runs once the recording holds the targets."""
            nonlocal writes_outside
            with self._agent.error_boundary:
                writes_outside = bool([each for each in targets if recording.before_write(each, is_recorded=True)])
            return function(*args, **kwargs)

        result = self.call(kind.name, "op", function, write if targets else function, args, kwargs, draws=kind.draws)
        if (targets or kind.is_test) and self.is_armed:
            with self._agent.error_boundary:
                entry = recording.entries[-1]
                if kind.is_test and args:
                    recording.keep_tested(args[0])
                elif result is None and targets and args and args[0] is targets[0]:
                    entry.gives_target = True
                    recording.end(entry, args[0])
                for made in entry.results if writes_outside else ():
                    made.version = None  # It may be a buffer, which a replay rewinds.
        return result

    def _other(self, kind: FunctionKind, function: Any, args: Any, kwargs: Any) -> Any:
        recording = self._recording
        if kind.role == "gradient" and recording.backward_passes:
            return self.call(kind.name, "gradients", function, function, args, kwargs)
        if kind.role in ("allocation", "collective"):
            for tensor in tensors_in(args) if kind.role == "collective" else ():
                if made := recording.made(tensor):  # A replay does not repeat it, and takes its result as it came.
                    made.version = None
                    if made.scalar is None and not made.requires_grad:
                        del recording.known[id(tensor)]
            return self._tracer.watch(function, args, kwargs, False)
        result = function(*args, **kwargs)
        if kind.role == "read" and args and (made := recording.made(args[0])):
            with self._agent.error_boundary:
                self._checks.readings.read(made, args[0], result)
        return result


def _targets(kind: FunctionKind, args: Any, kwargs: Any) -> list[Any]:
    """Gives the tensors that the call will change. The functions of `torch.nn.init` pass theirs by name."""
    if kind.writes or kwargs.get("inplace"):
        return _tensors_among(args[:1] or [kwargs.get("tensor")])
    return _tensors_among([kwargs.get("out")])


def _tensors_among(args: Any) -> list[Any]:
    found = []
    for item in args:
        if private.is_tensor(item):
            found.append(item)
        elif isinstance(item, list | tuple) and (len(item) <= _LONGEST_INDEX or isinstance(item[0], torch.Tensor)):
            found += _tensors_among(item)
    return found
