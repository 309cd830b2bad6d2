"""The recorder is a function mode that is on between a step's modules, and off inside them.

A call becomes an entry if it is a module's, or if it continues from an entry or a weight. The few other ops, which
prepare data or change weights by hand, could not be run again later. So the tracer watches those as they run.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ....agent.contract import Agent
from ....agent.stacks import raw_stack
from .. import private
from ..origins.checks import Checks
from ..origins.tracer import Tracer
from .entries import Entry, Role, tensors_in
from .function_kinds import FunctionKind, classify
from .recording import Recording
from .surroundings import Attributes, Generators, Surroundings, autocast_dtypes

_LONGEST_INDEX = 8  # A longer list that does not start with a tensor is taken to hold numbers.
_HOOKS = ("register_hook", "retain_grad")


class _Thread(threading.local):
    depth = 0  # The mode is off while this is above 0.
    is_on = False
    is_loading = False


class Recorder(private.FunctionMode):  # type: ignore[misc]
    """It records one thread's step. As a context manager, it stays off for the length of a block."""

    def __init__(
        self, agent: Agent, recording: Recording, checks: Checks, tracer: Tracer, is_replaying: Callable[[], bool]
    ) -> None:
        super().__init__()
        self.is_armed = False
        self.is_updating = False
        self.owner = threading.get_ident()
        self.running: Entry | None = None
        self._agent, self._recording, self._checks, self._tracer = agent, recording, checks, tracer
        self._is_replaying = is_replaying
        self._attributes, self._thread = Attributes(), _Thread()
        private.keep_from_compiler(Recorder.__torch_function__)

    def __enter__(self) -> None:
        thread = self._thread
        thread.depth += 1
        if thread.is_on and thread.depth == 1:
            thread.is_on = False
            private.set_function_mode(self, False)

    def __exit__(self, *_: object) -> None:
        self._thread.depth -= 1
        if self.is_armed:
            self.sync()

    def sync(self) -> None:
        """Turns the mode on or off for this thread, unless a block or a call is in progress."""
        thread = self._thread
        if not thread.depth:
            on = self.is_armed and not self.is_updating and self.owner == threading.get_ident()
            if on != thread.is_on:
                thread.is_on = on
                private.set_function_mode(self, on)

    def claim(self, thread: int) -> None:
        """This thread trains, so it is the one to record, unless it only serves a call of the present one."""
        if self.running is None:
            self.owner = thread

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
        if not self.is_armed or self.running or self.is_updating or self._is_replaying():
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
        is_model: bool = False,
    ) -> Any:
        """Gives `run(*args, **kwargs)`, and records that a replay is to call `function`. The mode must be off."""
        entry = None
        with self._agent.error_boundary:
            if self._recording.is_full(is_call=role == "call"):
                self._checks.make_room()
            surroundings, node = self._surroundings(role == "call", draws, module), private.next_sequence_number()
            made = Entry(name, role, function, raw_stack(), self._agent.moment, surroundings, node)
            made.needs_gradients, made.is_model = role in ("backward", "gradients"), is_model
            self._recording.begin(made, args, kwargs)
            entry = made
        if entry is None:
            return run(*args, **kwargs)
        self.running, result = entry, None
        try:
            result = run(*args, **kwargs)
        except BaseException:
            entry.has_raised = True
            raise
        finally:
            self.running = None
            with self._agent.error_boundary:
                self._recording.end(entry, result)
        return result

    def _surroundings(self, runs_python: bool, draws: bool, module: Any) -> Surroundings:
        generators = Generators(with_host=runs_python) if draws or runs_python else None
        if module is None:
            return Surroundings(torch.is_grad_enabled(), autocast_dtypes(), generators)
        attributes, training = self._attributes.copy(module), (module, module.training)
        return Surroundings(torch.is_grad_enabled(), autocast_dtypes(), generators, attributes, training)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_being_compiled() or (kind := classify(function)).role == "query":
            return function(*args, **kwargs)
        if not self.is_at_top or private.is_transformed():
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
        for tensor in _tensors_among((*args, *kwargs.values()) if kwargs else args):
            if continues := recording.made(tensor) is not None:
                break
            is_differentiable |= tensor.requires_grad
        is_differentiable &= torch.is_grad_enabled() and kind.name not in ("data", "detach", *_HOOKS)
        is_recorded = continues or is_differentiable or kind.is_test or kind.is_mode_sensitive
        targets = _targets(kind, args, kwargs) if kind.writes or kwargs else ()
        # A write to a weight, as in initializing or updating it by hand, must not be done a second time.
        if targets and kind.name != "requires_grad_" and any(each.requires_grad and each.is_leaf for each in targets):
            is_recorded = False
        if is_recorded:
            return self._record_op(kind, function, args, kwargs, targets)
        with self._agent.error_boundary:
            for tensor in targets:
                recording.before_write(tensor, is_recorded=False)
        return self._tracer.watch(function, args, kwargs, kind.only_moves)

    def _record_op(self, kind: FunctionKind, function: Any, args: Any, kwargs: Any, targets: Sequence[Any]) -> Any:
        recording, writes_outside = self._recording, False

        def write(*args: Any, **kwargs: Any) -> Any:
            """It runs once the recording holds the targets."""
            nonlocal writes_outside
            with self._agent.error_boundary:
                writes_outside = any([recording.before_write(each, is_recorded=True) for each in targets])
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
        if kind.role == "gradient" and recording.has_backward:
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
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, list | tuple) and (len(item) <= _LONGEST_INDEX or isinstance(item[0], torch.Tensor)):
            found += _tensors_among(item)
    return found
