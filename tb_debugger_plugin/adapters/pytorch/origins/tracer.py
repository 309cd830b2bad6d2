"""The tracer, a dispatch mode that sees every op: of a replay, of a single call, or of the whole run.

Each op that can compute a non-finite value costs one sum. Everything else is done only after a hit.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch

from ....agent.contract import Agent, Nesting
from ....agent.faults.nonfinite.origins import next_order
from ....agent.stacks import RawStack, raw_stack, resolved, user_frame
from ....agent.values import Flaws
from ....agent.variables.frames import FrameKeeper
from ....schema.origin import Phase
from .. import memory, private
from ..mode import Mode
from ..recording import function_kinds
from ..replay.guard import Guard
from ..values import flaws_of, is_readable, peek, tensors_in
from .forward_ops import ForwardOps, SeenOp
from .op_kinds import OpKind, classify
from .pending import Pending, ends_on_device
from .provenance import OpCall, Place, Provenance, storage_under

_Kind = TypeVar("_Kind", bound="Tracer")

_MOST_FORWARD_OPS = 1_000_000
_SUMMED = frozenset({torch.float32, torch.float64, torch.bfloat16})
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "pow", "remainder", "fmod", "floor_divide"})
_LIKELIHOODS = ("nll_loss_forward", "nll_loss2d_forward")
_NUMBERS = (float, int, bool, complex)
_CLEAN = Flaws()


class _Bypass(private.FunctionMode):  # type: ignore[misc]
    """The function mode that takes past the tracer the few functions which choose another algorithm under it.

    It is on only while an optimizer is traced, since a function mode would turn attention's fast path off.
    """

    def __init__(self, run_untraced: Callable[..., Any]) -> None:
        super().__init__()
        self._run_untraced = run_untraced
        private.keep_from_compiler(_Bypass.__torch_function__)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not private.is_being_compiled() and (kind := function_kinds.classify(function)).is_mode_sensitive:
            return self._run_untraced(kind.name, function, *args, **kwargs or {})
        return function(*args, **kwargs or {})


class Tracer(private.DispatchMode):  # type: ignore[misc]
    """The dispatch mode that looks at each op's output, and hands the non-finite ones to `Provenance`."""

    supports_higher_order_operators = True

    def __init__(self, agent: Agent, mode: Mode, nesting: Nesting, known: Provenance, guard: Guard | None) -> None:
        """With a `guard` it serves a replay, where time is no object: it looks at every op, and at once."""
        super().__init__()
        self.provenance = known
        self.spill = agent.setup.spill
        known.keep_in(self.spill)
        self.is_tracing = False
        self.is_on = False  # It is on the training thread's stack.
        self.backward_ended = 0  # Ops are numbered in the order they ran, and later ones work on gradients.
        self._backward_caller: FrameType | None = None
        self._frames = FrameKeeper(peek, self.spill.try_keep) if guard and agent.setup.shows_faults else None
        self.first_node = 0  # This is the number of the first autograd node of the call that is being replayed.
        self._agent = agent
        self._mode = mode
        self._nesting = nesting
        self._guard = guard
        self._kinds: dict[int, OpKind] = {}
        self._forward_ops = ForwardOps()
        self._bypass = _Bypass(self.run_untraced)
        self._threads_on: dict[int, bool] = {}  # It is on for these threads. True says that the bypass is too.
        self._phase: Phase = "forward"  # That of the single call which is being watched.
        self._base: FrameType | None = None
        self._outer: RawStack = []
        self.pending = Pending(known)
        private.keep_from_compiler(Tracer.__torch_dispatch__, with_callees=True)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper costs more than the rest of a call, and compiled code runs eagerly by then.

    @property
    def active(self) -> "Tracer":
        """The tracer of the replay that is running, or else this one."""
        return self._mode.replay.tracer if self._mode.replay else self

    @property
    def _is_in_update(self) -> bool:
        """Whether its ops are an optimizer's. Those of a replay are not, even after an update that has raised."""
        return self._mode.is_updating and self._guard is None

    def for_replay(self, kind: type[_Kind], guard: Guard, is_tracing: bool = True) -> _Kind:
        tracer = kind(self._agent, self._mode, self._nesting, self.provenance.for_replay(), guard)
        tracer.trace(is_tracing, can_turn=False)
        return tracer

    def keep_no_values(self) -> None:
        """Follow only where NaNs go, which is all that a trial asks."""
        self._frames = None
        self.provenance.keep_no_values()

    def trace(self, is_tracing: bool, can_turn: bool = True) -> None:
        """Begin or stop looking at ops. Where the stack of modes must stay as it is, the tracer is not turned."""
        self.is_tracing = is_tracing
        if can_turn:
            self.turn(is_tracing)

    def turn(self, on: bool) -> None:
        """Put the mode on the training thread's stack, or take it off."""
        if on or self._threads_on:
            self.turn_on_this_thread(on)
        self.is_on = on

    def turn_on_this_thread(self, on: bool) -> None:
        thread, needs_bypass = threading.get_ident(), on and self._is_in_update
        private.set_mode(self, on)
        if needs_bypass != self._threads_on.pop(thread, False):
            private.set_function_mode(self._bypass, needs_bypass)
        if on:
            self._threads_on[thread] = needs_bypass

    def run_untraced(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function as one op. With a gradient to record, it would choose the same algorithm either way."""
        is_differentiable = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in([args, kwargs]))
        if is_differentiable or not private.has_mode(self):
            return function(*args, **kwargs)
        private.set_mode(self, False)
        try:
            result = function(*args, **kwargs)
            with self._agent.tracing(), private.unobserved():
                if self.is_tracing and all(map(private.has_plain_storage, tensors_in(result))):
                    self._trace(OpKind(function, function, name, "computes"), args, {}, result, None)
            return result
        finally:
            private.set_mode(self, True)

    def watch(self, function: Any, args: Any, kwargs: Any, only_moves: bool = False, phase: Phase = "forward") -> Any:
        """Trace one call. One that `only_moves` values matters only while something non-finite may be about."""
        if self.is_tracing or (only_moves and not (self.provenance.by_storage or self.pending.ops)):
            return function(*args, **kwargs)
        was_on = self.is_on
        self._phase = phase
        self.trace(True)
        try:
            return function(*args, **kwargs)
        finally:
            self._phase = "forward"
            self.is_tracing = False
            self.turn(was_on)

    @contextmanager
    def replaying(self, stack: RawStack) -> Iterator[None]:
        """Trace the block as if that stack had called it."""
        self._base, self._outer, self.first_node = sys._getframe(2), stack, private.next_sequence_number()
        self.turn(self.is_tracing)
        try:
            yield
        finally:
            self.turn(False)
            self._base = None

    @contextmanager
    def on_replica_thread(self) -> Iterator[None]:
        """Trace the block on one of `DataParallel`'s new threads, which has no modes."""
        with self._forward_ops.replica_threads:
            private.set_mode(self, True)
            try:
                yield
            finally:
                private.set_mode(self, False)

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Surround a backward pass."""
        outer = self._backward_caller
        self._backward_caller = user_frame() if self.is_tracing else None
        try:
            with self._forward_ops.nested if private.in_backward() else self._forward_ops.callers:
                yield
        finally:
            self._backward_caller = outer

    def note_backward_end(self) -> int:
        self.backward_ended = next_order()
        return self.backward_ended

    def graph_ran(self, name: str) -> None:
        """Note a captured graph. What it gives does not come from outside, though no op is seen to compute it."""
        if self.is_tracing:
            self.pending.settle()  # Those ops came after an earlier graph, or after none.
            phase: Phase = "backward" if private.in_backward() else "forward"
            self.provenance.graph_ran(Place(name, phase, resolved(self.stack())))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = self._kinds.get(id(func))  # An op's own hash is written in Python.
        if kind is None:
            kind = self._kinds[id(func)] = classify(func)
        func, kwargs, guard = kind.run, kwargs or {}, self._guard
        if kind.refuses_numbers and any(type(each) in _NUMBERS for each in args[: kind.refuses_numbers]):
            args = private.with_numbers_as_tensors(kind.op, args)
        if types and any(map(private.has_own_dispatch, types)):
            if not (self.is_tracing and any(map(private.wraps_plain_tensors, types))):
                return func(*args, **kwargs)
            self._note_forward_op(kind)
            return NotImplemented  # The subclass takes the op apart, and the tracer sees the parts.
        if (kind.role == "nothing" and not (kind.allocates or guard)) or private.is_faking():
            return func(*args, **kwargs)
        before = None
        if guard:
            self.spill.trim()
            guard.before(kind, args, kwargs)
        if self.is_tracing and kind.reads_target and not self._is_in_update:
            with self._agent.tracing():
                before = self._look_before(kind, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            if self.is_tracing:
                with self._agent.tracing():
                    self.pending.settle()
                    inputs, place = self._call(kind, args, kwargs, None, None).inputs, self._place(kind)
                    self.provenance.refused(kind, inputs, place)
                    if guard:
                        self.provenance.note_raised(kind, inputs, place)
            raise
        try:
            if guard:
                guard.after(kind, args, result)
            if self.is_tracing:
                self._trace(kind, args, kwargs, result, before)
                if guard:
                    self.provenance.labels.op_ran(args, result, bool(kind.written))
        except Exception:
            with self._agent.tracing():
                raise
        return result

    def _is_late(self, tensor: Any) -> bool:
        return self._guard is None and not memory.is_on_host(tensor)

    def _look_before(self, kind: OpKind, args: Any, kwargs: Any) -> Any:
        target = args[0]
        if not isinstance(target, torch.Tensor) or not self._may_give_flaws(kind, args, kwargs):
            return None
        return ends_on_device(target) if self._is_late(target) else self._flaws(target) or _CLEAN

    def _trace(self, kind: OpKind, args: Any, kwargs: Any, result: Any, before: Any) -> None:
        if kind.role == "collective":  # Its result may not have arrived yet.
            self.provenance.shared_with_ranks(args)
            return
        if kind.allocates and not self._is_in_update and private.is_dense(result) and is_readable(result):
            phase, seen = self._whereabouts(kind)
            self.provenance.allocated(result, seen.stack, phase, seen.layer)
        self._note_forward_op(kind)
        if kind.role == "nothing":
            return
        if kind.name in _LIKELIHOODS:
            self.provenance.note_labels(args[1], args[4])
        if 0 in kind.written and isinstance(args[0], torch.Tensor):
            self.provenance.written(args[0])
        if not self._may_give_flaws(kind, args, kwargs):
            return
        parts = [(args, result)] if isinstance(result, torch.Tensor) else _parts(kind, args, kwargs, result)
        for inputs, output in parts:
            if self._is_late(output):
                self.pending.add(self._call(kind, inputs, kwargs, output, None), before, *self._whereabouts(kind))
            elif flaws := self._flaws(output):
                self.pending.settle()  # What it was computed from may still be waiting on a device.
                known = before if isinstance(before, Flaws) else None
                op = self.provenance.add(self._call(kind, inputs, kwargs, output, known), flaws, self._place(kind))
                if self._frames and self._base and op.computed:
                    op.frames = self._frames.keep(self._base)

    def _may_give_flaws(self, kind: OpKind, args: Any, kwargs: Any) -> bool:
        if self._guard or (kind.role == "computes" and not (kind.is_harmless and kind.is_harmless(args, kwargs))):
            return True
        if any(type(item) is float and not math.isfinite(item) for item in args):
            return True
        if self.pending.ops and self.pending.has_output_in(map(storage_under, tensors_in(args))):
            return True
        return bool(self.provenance.by_storage) and self.provenance.touches(args)

    @staticmethod
    def _flaws(tensor: Any) -> Flaws | None:
        """Return a tensor's flaws. A sum is non-finite if an element is, but finite elements can overflow it too."""
        is_summed = tensor.dtype in _SUMMED and tensor.layout is torch.strided and not tensor.is_nested
        if is_summed and math.isfinite(tensor.sum().item() if tensor.dim() else tensor.item()):
            return None
        return flaws_of(tensor) if tensor.is_floating_point() or tensor.is_complex() else None

    @staticmethod
    def _call(kind: OpKind, args: Any, kwargs: Any, output: Any, before: Flaws | None) -> OpCall:
        if kind.is_batch_norm and len(args) > 5 and args[5] is True:  # The statistics play no part in its output.
            args = (*args[:3], *args[5:])
        if kind.scratch:
            args = [None if place in kind.scratch else each for place, each in enumerate(args)]
        ignores_target = 0 in kind.written and not kind.reads_target
        given = [*args[ignores_target:], *(item for name, item in kwargs.items() if name not in kind.written)]
        if "ctc_loss" in kind.name:  # Its lengths come as lists, and are what explains its faults.
            given = [torch.tensor(each) if isinstance(each, list) else each for each in given]
        # A whole number is an operand where it is passed alone; in a list it is a size or an axis.
        inputs = [
            item
            for each in given
            for item in (each if isinstance(each, list | tuple) else [each])
            if isinstance(item, torch.Tensor | float) or (type(each) is int and kind.name.rstrip("_") in _ARITHMETIC)
        ]
        return OpCall(kind, inputs, output, before)

    def stack(self) -> RawStack:
        return raw_stack(self._base) + self._outer

    def _note_forward_op(self, kind: OpKind) -> None:
        table = self._forward_ops.own()
        if self._is_in_update or (number := private.next_sequence_number() - 1) in table:
            return
        if (node := private.running_node()) and not self._is_recomputing(user_frame()):
            table[number] = self._forward_ops.of(node)  # In a double backward, it stands for the same forward op.
        else:
            table[number] = SeenOp(kind.name, self.stack(), self._nesting.layer)

    def _is_recomputing(self, frame: FrameType | None) -> bool:
        """Return whether activation checkpointing is running forward ops inside the backward pass."""
        in_users_code = frame is not None and frame is not self._backward_caller
        return bool(torch.is_grad_enabled() and (self._nesting.depth or in_users_code))

    def _whereabouts(self, kind: OpKind) -> tuple[Phase, SeenOp]:
        frame = user_frame()
        phase: Phase = "optimizer" if self._is_in_update and self._phase == "forward" else self._phase
        if (node := private.running_node()) and not self._is_recomputing(frame):
            phase, caller = "backward", self._backward_caller
            # The user's own code runs in a backward pass as a hook, or as the `backward` of a custom Function.
            if not (frame and caller and frame is not caller):
                return phase, self._forward_ops.of(node)
        return phase, SeenOp(kind.name, self.stack(), self._nesting.layer)

    def _place(self, kind: OpKind) -> Place:
        phase, seen = self._whereabouts(kind)
        return Place(seen.op, phase, resolved(seen.stack), seen.layer)

    def end_step(self) -> None:
        if self.pending.ops:
            self.pending.settle()
        self._forward_ops.clear()
        self.provenance.end_step()

    def trim(self) -> None:
        """Bound the memory of a program that runs its model again and again while no step ends."""
        if len(self._forward_ops) > _MOST_FORWARD_OPS:
            self.end_step()
        elif self.provenance.is_crowded:
            self.pending.settle()
            self.provenance.end_step()


def _parts(kind: OpKind, args: Any, kwargs: Any, result: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each output with its inputs. A foreach or a fused op is one op per position in its lists."""
    outputs = result
    if kind.written and result is None:
        first = kind.written[0]
        outputs = args[first] if isinstance(first, int) else kwargs[first]
    outputs = outputs[: kind.results] if isinstance(outputs, list | tuple) else [outputs]
    by_position = kind.name.startswith(("_foreach_", "_fused_", "_amp_foreach"))
    for place, output in enumerate(outputs):
        inputs = args
        if by_position:
            inputs = [
                each[place] if isinstance(each, list | tuple) and len(each) == len(outputs) else each for each in args
            ]
        yield from ((inputs, each) for each in tensors_in(output))
