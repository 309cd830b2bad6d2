"""The tracer is a dispatch mode that sees every op, forward, backward and in the optimizer.

Each op that can compute a non-finite value costs one sum. Everything else is done only after a hit. On
an accelerator the sums stay on the device and are read back together, at the update or when the tensors
that wait on them take too much memory.
"""

import math
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from ....agent.contract import Agent
from ....agent.stacks import current_stack, line_at, user_frame
from ....agent.values import Flaws
from ....schema.catalog import Line
from ....schema.origin import Phase
from ....tensors.limits import MIB
from ...layers import Nesting
from .. import private
from ..values import TorchValue, floats_of, is_readable
from .op_kinds import OpKind, classify
from .provenance import Call, Place, Provenance, flattened

_WAITING_BYTES = 512 * MIB
_MOST_SITES = 1_000_000
_SUMMED = frozenset({torch.float32, torch.float64, torch.bfloat16})
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "pow", "remainder", "fmod", "floor_divide"})
_CLEAN = Flaws()
_Site = tuple[str, CodeType | None, int]  # A forward op, and the user's instruction that ran it.


class Tracer(private.DispatchMode):  # type: ignore[misc]
    """It looks at each op's output, and hands the non-finite ones to `Provenance`."""

    supports_higher_order_operators = True

    def __init__(self, agent: Agent, nesting: Nesting, provenance: Provenance) -> None:
        super().__init__()
        self.is_tracing = False
        self.is_resting = False  # During an update that cannot compute a non-finite value.
        self.observer: Callable[[str, Any, Any], None] | None = None  # For Health: the op, its arguments, its result.
        self.optimizer: str | None = None  # The one that is updating.
        self.backward_caller: FrameType | None = None
        self.reads_late = False  # Treats the CPU as an accelerator, so that tests reach that path without one.
        self._agent, self._nesting, self._provenance = agent, nesting, provenance
        self._kinds: dict[int, OpKind] = {}
        self._sites: dict[int, _Site] = {}  # By the sequence number of the op's autograd node.
        self._waiting: list[tuple[Call, Any, Any, Place]] = []
        self._waiting_bytes = 0
        self._lock = threading.Lock()
        private.keep_from_compiler(Tracer.__torch_dispatch__, with_callees=True)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper costs more than the rest of a call, and compiled code runs eagerly by then.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = self._kinds.get(id(func))  # An op's own hash is written in Python.
        if kind is None:
            kind = self._kinds[id(func)] = classify(func)
        func, kwargs = kind.run, kwargs or {}
        if kind.role == "nothing" or (types and any(map(private.has_own_dispatch, types))):
            return func(*args, **kwargs)
        before = None
        if self.is_tracing and kind.reads_target and not self.optimizer:
            with self._agent.error_boundary:
                before = self._look_before(args)
        result = func(*args, **kwargs)
        try:
            if self.observer:
                self.observer(kind.name, args, result)
            if self.is_tracing:
                self._trace(kind, args, kwargs, result, before)
        except Exception:
            with self._agent.error_boundary:
                raise
        return result

    def _look_before(self, args: Any) -> Any:
        target = args[0]
        if not isinstance(target, torch.Tensor):
            return None
        return _ends(target) if self.reads_late or not target.is_cpu else self._flaws(target) or _CLEAN

    def _trace(self, kind: OpKind, args: Any, kwargs: Any, result: Any, before: Any) -> None:
        if kind.role == "collective":  # Its result may not have arrived yet.
            self._provenance.shared_with_ranks(args)
            return
        if not self.optimizer and (number := private.next_sequence_number() - 1) not in self._sites:
            self._sites[number] = self._site(kind)
        computes = kind.role == "computes" and not (kind.is_harmless and kind.is_harmless(args, kwargs))
        for inputs, output in (
            ((args, result),) if isinstance(result, torch.Tensor) else _parts(kind, args, kwargs, result)
        ):
            if self.reads_late or not output.is_cpu:
                self._wait(self._call(kind, inputs, kwargs, output, None), before)
            elif (computes or self._is_handed_flaws(inputs)) and (flaws := self._flaws(output)):
                known = before if isinstance(before, Flaws) else None
                self._provenance.add(self._call(kind, inputs, kwargs, output, known), flaws, self._place(kind, True))

    def _is_handed_flaws(self, args: Any) -> bool:
        for item in args:
            if type(item) is float and not math.isfinite(item):
                return True
        return bool(self._provenance.by_storage) and self._provenance.touches(args)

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
        ignores_target = 0 in kind.written and not kind.reads_target
        given = [*args[ignores_target:], *(item for name, item in kwargs.items() if name not in kind.written)]
        # A whole number is an operand where it is passed alone; in a list it is a size or an axis.
        inputs = [
            item
            for each in given
            for item in flattened([each])
            if isinstance(item, torch.Tensor | float) or (type(each) is int and kind.name.rstrip("_") in _ARITHMETIC)
        ]
        return Call(kind, inputs, output, before)

    def _site(self, kind: OpKind) -> _Site:
        frame = user_frame(3)
        if (node := private.running_node()) and not self._is_recomputing(frame):
            return self._site_of(node)  # A double backward: the new node stands for the same forward op.
        return (kind.name, frame.f_code, frame.f_lasti) if frame else (kind.name, None, 0)

    def _is_recomputing(self, frame: FrameType | None) -> bool:
        """Activation checkpointing runs forward ops inside the backward pass."""
        in_users_code = frame is not None and frame is not self.backward_caller
        return bool(torch.is_grad_enabled() and (self._nesting.depth or in_users_code))

    def _site_of(self, node: Any) -> _Site:
        number = private.sequence_number(node)
        # An in-place op on a view is wrapped in a node made just after its own.
        wraps = "CopySlices" in node.name()
        nearby = range(number - 1, number - 4, -1) if wraps else [number]
        name, code, offset = next((self._sites[each] for each in nearby if each in self._sites), (node.name(), None, 0))
        is_builtin = wraps or node.name()[-1].isdigit()  # Else the node of a custom Function, which names it best.
        return name if is_builtin else node.name(), code, offset

    def _place(self, kind: OpKind, whole_stack: bool) -> Place:
        frame = user_frame()
        phase: Phase = "optimizer" if self.optimizer else "forward"
        if (node := private.running_node()) and not self._is_recomputing(frame):
            phase, caller = "backward", self.backward_caller
            is_users_hook = frame and caller and frame is not caller and not private.is_custom_function(node)
            if not is_users_hook:
                name, code, offset = self._site_of(node)
                return Place(name, phase, _resolved(code, offset))
        line = _resolved(frame.f_code, frame.f_lasti) if frame else ()
        return Place(kind.name, phase, current_stack() if whole_stack else line, self._nesting.layer)

    def _wait(self, call: Call, before: Any) -> None:
        if (ends := _ends(call.output)) is None:
            return
        tensors = [each for each in (*call.inputs, call.output) if isinstance(each, torch.Tensor)]
        # An in-place op's own version is counted only once it has returned.
        call.versions = {
            id(each): private.version(each) + bool(call.kind.written and each is call.output) for each in tensors
        }
        with self._lock:
            self._waiting.append((call, ends, before, self._place(call.kind, False)))
            self._waiting_bytes += call.output.numel() * call.output.element_size() + 10_000
        if self._waiting_bytes > _WAITING_BYTES:
            self.settle()

    def settle(self) -> None:
        """Reads back the sums that wait on a device."""
        if not self._waiting:
            return
        with self._lock, private.unobserved():
            waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
            read: dict[int, Flaws] = {}
            for device in {ends.device for _, ends, _, _ in waiting}:
                batch = [ends for _, ends, _, _ in waiting if ends.device == device]
                read |= {
                    id(e): Flaws.between(*pair) for e, pair in zip(batch, torch.stack(batch).tolist(), strict=True)
                }
            for call, ends, before, place in waiting:
                if read[id(ends)]:
                    call.target_before = Flaws.between(*before.tolist()) if isinstance(before, torch.Tensor) else None
                    self._provenance.add(call, read[id(ends)], place)

    def end_step(self) -> None:
        self.settle()
        self._sites = {}
        self._provenance.end_step()

    def trim(self) -> None:
        """For a program that runs its model again and again while no step ends."""
        if len(self._sites) > _MOST_SITES or self._provenance.is_crowded:
            self.end_step()


def _ends(tensor: Any) -> Any:
    """The minimum and the maximum, still on the device. None if the tensor cannot hold a NaN."""
    floats = floats_of(tensor) if is_readable(tensor) else None
    if floats is None or not floats.numel():
        return None
    ends = torch.stack(torch.aminmax(floats))
    return (ends.clamp(-1, 1).where(ends.isfinite(), ends) if ends.dtype == torch.float64 else ends).float()


def _parts(kind: OpKind, args: Any, kwargs: Any, result: Any) -> Iterator[tuple[Any, Any]]:
    """Each output with its inputs. A foreach or a fused op is one op per position in its lists."""
    outputs = result
    if kind.written and result is None:
        first = kind.written[0]
        outputs = args[first] if isinstance(first, int) else kwargs[first]
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    by_position = kind.name.startswith(("_foreach_", "_fused_", "_amp_foreach"))
    for place, output in enumerate(outputs):
        inputs = args
        if by_position:
            inputs = [
                each[place] if isinstance(each, list | tuple) and len(each) == len(outputs) else each for each in args
            ]
        yield from ((inputs, each) for each in flattened([output]) if isinstance(each, torch.Tensor))


def _resolved(code: CodeType | None, offset: int) -> tuple[Line, ...]:
    if code is None:
        return ()
    number = next((line for start, end, line in code.co_lines() if start <= offset < end and line), code.co_firstlineno)
    return (line_at(code.co_filename, number, code.co_name),)
