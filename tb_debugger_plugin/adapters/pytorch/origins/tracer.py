"""The tracer is a dispatch mode that sees every op: of a replay, of a single call, or of the whole run.

Each op that can compute a non-finite value costs one sum. Everything else is done only after a hit. On
an accelerator the sums stay on the device and are read back together, at the update or when the tensors
that wait on them take too much memory.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch

from ....agent.contract import Agent
from ....agent.faults.origins import next_order
from ....agent.stacks import RawStack, raw_stack, resolved, user_frame
from ....agent.values import Flaws
from ....schema.origin import Phase
from ...layers import Nesting
from .. import memory, private
from ..reductions import ends_of
from ..replay.entries import tensors_in
from ..values import TorchValue, is_readable, storage_of
from .bypass import Bypass
from .op_kinds import OpKind, classify
from .provenance import Call, Place, Provenance, flattened
from .sites import Site, Sites

_BYTES_PER_OP = 10_000  # A waiting op costs about this much besides its tensors.
_MOST_SITES = 1_000_000
_SUMMED = frozenset({torch.float32, torch.float64, torch.bfloat16})
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "pow", "remainder", "fmod", "floor_divide"})
_LIKELIHOODS = ("nll_loss_forward", "nll_loss2d_forward")
_NUMBERS = (float, int, bool, complex)
_CLEAN = Flaws()


class _Waiting(NamedTuple):
    """This op has run on a device, and the minimum and the maximum of its output have not been read back."""

    call: Call
    ends: Any
    before: Any  # These are the ends that an in-place op's target had.
    phase: Phase
    site: Site
    order: int


class Bystander(Protocol):
    """It is shown each op of a replay."""

    def before(self, kind: OpKind, args: Any, kwargs: Any) -> None: ...
    def after(self, kind: OpKind, args: Any, result: Any) -> None: ...


class Tracer(private.DispatchMode):  # type: ignore[misc]
    """It looks at each op's output, and hands the non-finite ones to `Provenance`."""

    supports_higher_order_operators = True

    def __init__(self, agent: Agent, nesting: Nesting, provenance: Provenance, guard: Bystander | None = None) -> None:
        """With a `guard` it serves a replay, where time is no object: it looks at every op, and at once."""
        super().__init__()
        self.provenance = provenance
        self.is_tracing = False
        self.is_on = False  # It is on the training thread's stack, to trace or for the observer.
        self.observer: Callable[[str, Any, Any], None] | None = None  # For Health: the op, its arguments, its result.
        self.optimizer: str | None = None  # The one that is updating.
        self.backward_caller: FrameType | None = None
        self.first_node = 0  # This is the number of the first autograd node of the entry that is being replayed.
        self._agent, self._nesting, self._guard = agent, nesting, guard
        self._kinds: dict[int, OpKind] = {}
        self._sites = Sites()
        self._bypass = Bypass(self.run_untraced)
        self._threads_on: dict[int, bool] = {}  # It is on for these threads. True says that the bypass is too.
        self._is_loading = False
        self._base: FrameType | None = None
        self._outer: RawStack = []
        self.waiting: list[_Waiting] = []
        self._waiting_storages: set[int] = set()
        self._kept_storages: set[int] = set()  # The waiting ops keep these alive, as inputs or as outputs.
        self._waiting_bytes = 0
        self._lock = threading.Lock()
        private.keep_from_compiler(Tracer.__torch_dispatch__, with_callees=True)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper costs more than the rest of a call, and compiled code runs eagerly by then.

    def turn(self, on: bool) -> None:
        if on or self._threads_on:
            self.turn_on_this_thread(on)
        self.is_on = on

    def turn_on_this_thread(self, on: bool) -> None:
        thread, needs_bypass = threading.get_ident(), on and self.optimizer is not None
        private.set_mode(self, on)
        if needs_bypass != self._threads_on.pop(thread, False):
            private.set_function_mode(self._bypass, needs_bypass)
        if on:
            self._threads_on[thread] = needs_bypass

    def run_untraced(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The function counts as one op. With a gradient to record, it would choose the same algorithm either way."""
        is_differentiable = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in([args, kwargs]))
        if is_differentiable or not private.has_mode(self):
            return function(*args, **kwargs)
        private.set_mode(self, False)
        try:
            result = function(*args, **kwargs)
            with self._agent.error_boundary, private.unobserved():
                if self.is_tracing and all(map(private.has_plain_storage, tensors_in(result))):
                    self._trace(OpKind(function, function, name, "computes"), args, {}, result, None)
            return result
        finally:
            private.set_mode(self, True)

    def watch(self, function: Callable[..., Any], args: Any, kwargs: Any, only_moves: bool) -> Any:
        """Traces one call. One that `only_moves` values matters only while something non-finite may be about."""
        if self.is_tracing or (only_moves and not (self.provenance.by_storage or self.waiting)):
            return function(*args, **kwargs)
        was_on, self.is_tracing = self.is_on, True
        self.turn(True)
        try:
            return function(*args, **kwargs)
        finally:
            self.is_tracing = False
            self.turn(was_on)

    def watch_loading(self, fetch: Callable[[], Any]) -> Any:
        self._is_loading = True
        try:
            return self.watch(fetch, (), {}, only_moves=False)
        finally:
            self._is_loading = False

    @contextmanager
    def replaying(self, stack: RawStack) -> Iterator[None]:
        """Traces the block as if that stack had called it."""
        self._base, self._outer, self.first_node = sys._getframe(2), stack, private.next_sequence_number()
        self.turn(self.is_tracing)
        try:
            yield
        finally:
            self.turn(False)
            self._base = None

    @contextmanager
    def on_replica_thread(self) -> Iterator[None]:
        """`DataParallel` runs each replica on a new thread, which has no modes."""
        self._sites.replica_threads.add(thread := threading.get_ident())
        private.set_mode(self, True)
        try:
            yield
        finally:
            private.set_mode(self, False)
            self._sites.replica_threads.discard(thread)

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """It surrounds each backward pass."""
        thread, outer = threading.get_ident(), self.backward_caller
        self.backward_caller = user_frame() if self.is_tracing else None
        if is_nested := private.in_backward():
            self._sites.nested.append(thread)
        else:
            self._sites.callers.add(thread)
        try:
            yield
        finally:
            self.backward_caller = outer
            self._sites.nested.remove(thread) if is_nested else self._sites.callers.discard(thread)

    def graph_ran(self) -> None:
        """What a CUDA graph gives does not come from outside, though no op is seen to compute it."""
        if self.is_tracing:
            phase: Phase = "backward" if private.in_backward() else "forward"
            self.provenance.graph = Place("a CUDA graph", phase, resolved(self.stack()))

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
            self._note_site(kind)
            return NotImplemented  # The subclass takes the op apart, and the tracer sees the parts.
        if (kind.role == "nothing" and not (kind.allocates or guard)) or private.is_faking():
            return func(*args, **kwargs)
        before = None
        if guard:
            guard.before(kind, args, kwargs)
        if self.is_tracing and kind.reads_target and not self.optimizer:
            with self._agent.error_boundary:
                before = self._look_before(kind, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            if self.is_tracing:
                with self._agent.error_boundary:
                    self.settle()
                    self.provenance.refused(kind, self._call(kind, args, kwargs, None, None).inputs, self._place(kind))
            raise
        try:
            if guard:
                guard.after(kind, args, result)
            if self.observer:
                self.observer(kind.name, args, result)
            if self.is_tracing:
                self._trace(kind, args, kwargs, result, before)
        except Exception:
            with self._agent.error_boundary:
                raise
        return result

    def is_late(self, tensor: Any) -> bool:
        return self._guard is None and memory.is_on_device(tensor)

    def _look_before(self, kind: OpKind, args: Any, kwargs: Any) -> Any:
        target = args[0]
        if not isinstance(target, torch.Tensor) or not self._may_give_flaws(kind, args, kwargs):
            return None
        return _ends(target) if self.is_late(target) else self._flaws(target) or _CLEAN

    def _trace(self, kind: OpKind, args: Any, kwargs: Any, result: Any, before: Any) -> None:
        if kind.role == "collective":  # Its result may not have arrived yet.
            self.provenance.shared_with_ranks(args)
            return
        if kind.allocates and not self.optimizer and private.is_dense(result) and is_readable(result):
            phase, site = self._whereabouts(kind)
            self.provenance.allocated(result, site.stack, phase, site.layer)
        self._note_site(kind)
        if kind.role == "nothing":
            return
        if kind.name in _LIKELIHOODS:
            self.provenance.labels = args[1], args[4]
        if 0 in kind.written and isinstance(args[0], torch.Tensor):
            self.provenance.written(args[0])
        if not self._may_give_flaws(kind, args, kwargs):
            return
        for inputs, output in (
            ((args, result),) if isinstance(result, torch.Tensor) else _parts(kind, args, kwargs, result)
        ):
            if self.is_late(output):
                self._wait(self._call(kind, inputs, kwargs, output, None), before)
            elif flaws := self._flaws(output):
                self.settle()  # What it was computed from may still be waiting on a device.
                known = before if isinstance(before, Flaws) else None
                self.provenance.add(self._call(kind, inputs, kwargs, output, known), flaws, self._place(kind))

    def _may_give_flaws(self, kind: OpKind, args: Any, kwargs: Any) -> bool:
        if self._guard or (kind.role == "computes" and not (kind.is_harmless and kind.is_harmless(args, kwargs))):
            return True
        if any(type(item) is float and not math.isfinite(item) for item in args):
            return True
        if self._waiting_storages:
            dense = (each for each in flattened(args) if isinstance(each, torch.Tensor) and private.is_dense(each))
            if not self._waiting_storages.isdisjoint(map(private.storage_key, dense)):
                return True
        return bool(self.provenance.by_storage) and self.provenance.touches(args)

    @staticmethod
    def _flaws(tensor: Any) -> Flaws | None:
        """A sum is non-finite if an element is, but finite elements can overflow it too."""
        if tensor.dtype in _SUMMED and tensor.layout is torch.strided and not tensor.is_nested:
            if math.isfinite(tensor.sum().item() if tensor.dim() else tensor.item()):
                return None
        elif not (tensor.is_floating_point() or tensor.is_complex()) or not is_readable(tensor):
            return None
        return TorchValue(tensor).flaws()

    @staticmethod
    def _call(kind: OpKind, args: Any, kwargs: Any, output: Any, before: Flaws | None) -> Call:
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
            for item in flattened([each])
            if isinstance(item, torch.Tensor | float) or (type(each) is int and kind.name.rstrip("_") in _ARITHMETIC)
        ]
        return Call(kind, inputs, output, before)

    def stack(self) -> RawStack:
        return raw_stack(self._base) + self._outer

    def _note_site(self, kind: OpKind) -> None:
        sites = self._sites.own()
        if self.optimizer or (number := private.next_sequence_number() - 1) in sites:
            return
        if (node := private.running_node()) and not self._is_recomputing(user_frame()):
            sites[number] = self._sites.of(node)  # A double backward: the new node stands for the same forward op.
        else:
            sites[number] = Site(kind.name, self.stack(), self._nesting.layer)

    def _is_recomputing(self, frame: FrameType | None) -> bool:
        """Activation checkpointing runs forward ops inside the backward pass."""
        in_users_code = frame is not None and frame is not self.backward_caller
        return bool(torch.is_grad_enabled() and (self._nesting.depth or in_users_code))

    def _whereabouts(self, kind: OpKind) -> tuple[Phase, Site]:
        frame = user_frame()
        phase: Phase = "optimizer" if self.optimizer else "input" if self._is_loading else "forward"
        if (node := private.running_node()) and not self._is_recomputing(frame):
            phase, caller = "backward", self.backward_caller
            # The user's own code runs in a backward pass as a hook, or as the `backward` of a custom Function.
            if not (frame and caller and frame is not caller):
                return phase, self._sites.of(node)
        return phase, Site(kind.name, self.stack(), self._nesting.layer)

    def _place(self, kind: OpKind) -> Place:
        phase, site = self._whereabouts(kind)
        return Place(site.op, phase, resolved(site.stack), site.layer)

    def _wait(self, call: Call, before: Any) -> None:
        if (ends := _ends(call.output)) is None:
            return
        tensors = [each for each in (*call.inputs, call.output) if isinstance(each, torch.Tensor)]
        # An in-place op's own version is counted only once it has returned.
        call.versions = {
            id(each): private.version(each) + bool(call.kind.written and each is call.output) for each in tensors
        }
        passing = (each for each in tensors if private.has_plain_storage(each) and type(each) is not torch.nn.Parameter)
        sizes = {private.storage_key(each): min(each.nbytes, each.untyped_storage().nbytes()) for each in passing}
        with self._lock:
            self.waiting.append(_Waiting(call, ends, before, *self._whereabouts(call.kind), next_order()))
            self._waiting_storages |= {private.storage_key(call.output)} if private.is_dense(call.output) else set()
            self._waiting_bytes += _BYTES_PER_OP + sum(sizes[key] for key in sizes.keys() - self._kept_storages)
            self._kept_storages |= sizes.keys()
        if self._waiting_bytes > memory.WAITING_BYTES:
            self.settle()

    def waits_for(self, tensor: Any) -> bool:
        return storage_of(tensor) in self._waiting_storages

    def waiting_ends(self) -> list[Any]:
        """Gives the minimum and the maximum of each output that has not been looked at, still on its device."""
        return [each.ends for each in self.waiting]

    def forget_waiting(self) -> None:
        """The step's one read has shown them all to be finite."""
        with self._lock:
            self._take_waiting()

    def _take_waiting(self) -> list[_Waiting]:
        waiting, self.waiting = self.waiting, []
        self._waiting_storages, self._kept_storages, self._waiting_bytes = set(), set(), 0
        return waiting

    def settle(self) -> None:
        """Reads back the sums that wait on a device."""
        if not self.waiting:
            return
        with self._lock, private.unobserved():
            waiting = self._take_waiting()
            read: dict[int, Flaws] = {}
            for device in {each.ends.device for each in waiting}:
                batch = [each.ends for each in waiting if each.ends.device == device]
                read |= {
                    id(e): Flaws.between(*pair) for e, pair in zip(batch, torch.stack(batch).tolist(), strict=True)
                }
            for call, ends, before, phase, site, order in waiting:
                if read[id(ends)]:
                    call.target_before = Flaws.between(*before.tolist()) if isinstance(before, torch.Tensor) else None
                    place = Place(site.op, phase, resolved(site.stack), site.layer, order)
                    self.provenance.add(call, read[id(ends)], place)

    def end_step(self) -> None:
        if self.waiting:
            self.settle()
        self._sites.clear()
        self.provenance.end_step()

    def trim(self) -> None:
        """For a program that runs its model again and again while no step ends."""
        if len(self._sites) > _MOST_SITES:
            self.end_step()
        elif self.provenance.is_crowded:
            self.settle()
            self.provenance.end_step()


def _ends(tensor: Any) -> Any:
    """The minimum and the maximum as float32, still on the device. None if the tensor cannot hold a NaN."""
    if (ends := ends_of(tensor) if is_readable(tensor) else None) is None:
        return None
    return (ends.clamp(-1, 1).where(ends.isfinite(), ends) if ends.dtype == torch.float64 else ends).float()


def _parts(kind: OpKind, args: Any, kwargs: Any, result: Any) -> Iterator[tuple[Any, Any]]:
    """Each output with its inputs. A foreach or a fused op is one op per position in its lists."""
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
        yield from ((inputs, each) for each in flattened([output]) if isinstance(each, torch.Tensor))
