"""The recorder, a function mode that is on between a step's modules and off inside them.

A call is recorded if it is a module's, or if it continues from a recorded call or a weight. The few other ops, which
prepare data or change weights by hand, could not be run again later. So the tracer watches those as they run.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ....agent.contract import Agent
from ....agent.stacks import raw_stack
from .. import private
from ..checks.update import UpdateCheck
from ..health import HealthRules
from ..hooks.by_hand import HandUpdates
from ..mode import Mode
from ..origins.tracer import Tracer
from ..threads import ThreadSet
from ..values import tensors_in
from .batches import LoadedBatches
from .calls import Call, Role
from .context import CallContext, ContextReader
from .function_kinds import FunctionKind, classify
from .recording import Recording

_LONGEST_INDEX = 8  # A longer list that does not start with a tensor is taken to hold numbers.
_OF_GRADIENTS = ("backward", "gradients")
_WITHOUT_GRAPH = ("data", "detach", "register_hook", "retain_grad")


class _Pause(threading.local):
    """A context in which the recorder is off on this thread. Leaving the outermost turns it on if the mode says so."""

    def __init__(self, recorder: "Recorder", mode: Mode) -> None:
        self._recorder = recorder
        self._mode = mode
        self._depth = 0
        self._is_on = False

    def __enter__(self) -> None:
        self._depth += 1
        if self._is_on and self._depth == 1:
            self._is_on = False
            if private.function_modes() != 1:
                private.set_function_mode(self._recorder, False)
            elif (top := private.pop_function_mode()) is not self._recorder:
                private.push_function_mode(top)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth and self._mode.recorded_thread == threading.get_ident():
            self._is_on = True
            if private.function_modes():
                private.set_function_mode(self._recorder, True)
            else:
                private.push_function_mode(self._recorder)

    def by_pytorch(self, run: Callable[..., Any], *args: Any) -> Any:
        """Run a function while PyTorch has taken the recorder off, which it then puts back itself."""
        self._depth += 1
        try:
            return run(*args)
        finally:
            self._depth -= 1


class Recorder(private.FunctionMode):  # type: ignore[misc]
    """The function mode that adds one thread's top-level calls to the recording."""

    def __init__(
        self,
        agent: Agent,
        mode: Mode,
        recording: Recording,
        check: UpdateCheck,
        tracer: Tracer,
        health: HealthRules,
        by_hand: HandUpdates,
        batches: LoadedBatches,
    ) -> None:
        super().__init__()
        self.recording = recording
        self.running: Call | None = None
        self.paused = _Pause(self, mode)
        self._agent = agent
        self._mode = mode
        self._check = check
        self._tracer = tracer
        self._health = health
        self._by_hand = by_hand
        self._batches = batches
        self._contexts = ContextReader()
        self.loading = ThreadSet()  # A data set's transforms may be modules, and are no part of the step.
        private.keep_from_compiler(Recorder.__torch_function__)

    def run_paused(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.paused:
            return function(*args, **kwargs)

    @property
    def is_at_top(self) -> bool:
        """Whether a call that is made now is to be recorded."""
        is_recorded = self._mode.recorded_thread == (thread := threading.get_ident())
        return is_recorded and not (self.running or private.suspensions or thread in self.loading)

    def record(
        self,
        name: str,
        role: Role,
        function: Any,
        run: Callable[..., Any],
        args: Any,
        kwargs: Any,
        draws: bool = False,
        module: Any = None,
        input_name: str = "",
    ) -> Any:
        """Return `run(*args, **kwargs)`, and record that a replay is to call `function`. It must be paused."""
        recording, is_code = self.recording, role == "python"
        try:
            # Bytes count only when a module is called, so that a step with one large batch is not checked twice.
            is_heavy = is_code and recording.held_bytes > recording.most_bytes
            if is_heavy or len(recording.calls) > recording.most_calls:
                self._check.check_early()
            is_plain = not (is_code or draws or private.is_any_autocast_on())
            context = (
                CallContext(True)
                if is_plain and torch.is_grad_enabled()
                else self._contexts.take(module, is_code, draws)
            )
            stack, node, needs_gradients = raw_stack(skip=2), private.next_sequence_number(), role in _OF_GRADIENTS
            call = Call(name, role, function, stack, self._agent.moment, context, node, needs_gradients, input_name)
            recording.begin(call, args, kwargs)
        except Exception:  # Entering the boundary only on an error saves two calls.
            with self._agent.error_boundary:
                raise
            return run(*args, **kwargs)
        self.running = call
        result = None
        try:
            result = run(*args, **kwargs)
        except BaseException:
            call.note_raised()
            raise
        finally:
            self.running = None
            try:
                recording.end(call, result)
                if self._agent.demand.samples_health:
                    self._health.call_recorded(call, args, result)
            except Exception:
                with self._agent.error_boundary:
                    raise
        if self._check.outputs.is_busy:
            with self._agent.error_boundary:
                self._check.outputs.call_ended(call, args, kwargs, result)
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_dynamo_compiling() or private.compiler_callback() is not None:
            return function(*args, **kwargs)
        if (kind := classify(function)).role == "query" or not (self.is_at_top and private.is_plain_forward()):
            return function(*args, **kwargs)
        return self.paused.by_pytorch(self._op if kind.role == "op" else self._other, kind, function, args, kwargs)

    def _op(self, kind: FunctionKind, function: Any, args: Any, kwargs: Any) -> Any:
        recording, is_differentiable = self.recording, False
        if self._check.reads.doubt and not kind.is_test:
            self._check.reads.went_on_with(args, kwargs)
        if kind.is_mode_sensitive and "out" not in kwargs:
            run = partial(self._tracer.run_untraced, kind.name, function)
            return self.record(kind.name, "op", function, run, args, kwargs)
        continues = bool(args) and recording.made(args[0]) is not None
        for tensor in () if continues else _tensors_among((*args, *kwargs.values())):
            continues |= recording.made(tensor) is not None
            is_differentiable |= tensor.requires_grad
        if continues and not (kind.writes or kind.is_test or "out" in kwargs or "inplace" in kwargs):
            return self.record(kind.name, "op", function, function, args, kwargs, draws=kind.draws)
        is_differentiable &= torch.is_grad_enabled() and kind.name not in _WITHOUT_GRAPH
        is_recorded = continues or is_differentiable or kind.is_test or kind.is_mode_sensitive
        targets = _targets(kind, args, kwargs) if kind.writes or kwargs else ()
        if targets and self._by_hand.version is not None and kind.name != "requires_grad_":
            with self._agent.error_boundary:
                self._by_hand.before_write(targets)
        # A write to a weight, as in initializing or updating it by hand, must not be done a second time.
        if targets and kind.name != "requires_grad_" and any(each.requires_grad and each.is_leaf for each in targets):
            is_recorded = False
        if is_recorded:
            return self._record_op(kind, function, args, kwargs, targets)
        with self._agent.error_boundary:
            if kind.name == "one_hot" and args:
                recording.note_classes(args[0])
            for tensor in targets:
                recording.before_write(tensor, is_recorded=False)
                self._tracer.provenance.written(tensor)
        result = self._tracer.watch(function, args, kwargs, kind.only_moves)
        if self._batches.batches:
            with self._agent.error_boundary:
                self._batches.op_ran(kind.name, function, args, kwargs, result, targets)
        return result

    def _record_op(self, kind: FunctionKind, function: Any, args: Any, kwargs: Any, targets: Sequence[Any]) -> Any:
        recording, writes_outside = self.recording, False

        def write(*args: Any, **kwargs: Any) -> Any:
            """Run the op, once the recording holds its targets."""
            nonlocal writes_outside
            with self._agent.error_boundary:
                writes_outside = bool([each for each in targets if recording.before_write(each, is_recorded=True)])
            return function(*args, **kwargs)

        result = self.record(kind.name, "op", function, write if targets else function, args, kwargs, draws=kind.draws)
        if (targets or kind.is_test) and self._mode.is_recording:
            with self._agent.error_boundary:
                if kind.is_test and args:
                    recording.keep_tested(args[0])
                elif result is None and targets and args and args[0] is targets[0]:
                    recording.take_as_result(args[0])
                if writes_outside:
                    recording.wrote_outside()
        return result

    def _other(self, kind: FunctionKind, function: Any, args: Any, kwargs: Any) -> Any:
        recording = self.recording
        if kind.role == "gradient" and recording.backward_passes:
            return self.record(kind.name, "gradients", function, function, args, kwargs)
        if kind.role in ("allocation", "collective"):
            for tensor in tensors_in(args) if kind.role == "collective" else ():
                recording.not_repeated(tensor)
            return self._tracer.watch(function, args, kwargs)
        result = function(*args, **kwargs)
        if kind.role == "read" and args and (made := recording.made(args[0])):
            with self._agent.error_boundary:
                if self._check.outputs.is_busy:
                    self._check.outputs.read(args[0])
                if kind.name != "__repr__":  # A table of metrics may well have gaps.
                    self._check.reads.read(made, args[0], result)
        return result


def _targets(kind: FunctionKind, args: Any, kwargs: Any) -> list[Any]:
    """Return the tensors that the call will change. The functions of `torch.nn.init` pass theirs by name."""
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
