"""The recording: the calls since the latest check, and the tensors from outside that they were given."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ....agent.stacks import RawStack
from ....tensors.limits import MIB
from ...common.identity import Reference
from .. import memory, private
from ..values import tensors_in
from .calls import PLAIN, Call, HeldTensor, MadeTensor, maker_of, makers_of_inputs, pack

_SMALL = 1 * MIB
_LARGEST_COPY = 256 * MIB
_MOST_BYTES = 32 * MIB
_MOST_CALLS = 20_000
_MOST_CUTS = 2
_LONGEST_CHAIN = 8  # A call that later ones build on is kept through this many checks or batches.
_RECENT = 64


class Recording:
    """The calls, and for each tensor that they have used, the call that made it or the value that it had."""

    def __init__(self, on_outliving: Callable[[Any, str, RawStack], None]) -> None:
        """`on_outliving` is told of each tensor that is still alive when its call is dropped."""
        self.calls: list[Call] = []
        self.known: dict[int, MadeTensor | HeldTensor] = {}
        self.classes: deque[Any] = deque(maxlen=_RECENT)  # The program has made one-hot labels of these.
        self.backward_passes = 0
        self._has_unseen_ops = False  # A backward pass has gone through ops that no call accounts for.
        self.held_bytes = 0
        self.most_bytes, self.most_calls = _MOST_BYTES, _MOST_CALLS
        self._on_outliving = on_outliving
        self._held: dict[int, list[HeldTensor]] = {}  # The key is the storage. Most steps never need this table.
        self._unlisted: list[HeldTensor] = []
        self._tested: MadeTensor | None = None
        self._first_node = private.next_sequence_number()
        # Inputs up to this size are copied as they come. That is all of them until a step has shown that no module
        # overwrites its input. After that it is the small ones of a step with several batches, since NumPy can refill
        # a buffer without a trace. A write by a PyTorch op is seen in time anyway.
        self._copied_up_to = _LARGEST_COPY
        self._has_overwritten = False

    def raise_limits(self) -> None:
        """Allow twice what is left, which is still needed."""
        self.most_bytes = max(self.most_bytes, 2 * self.held_bytes)
        self.most_calls = max(self.most_calls, 2 * len(self.calls))

    def made(self, tensor: Any) -> MadeTensor | None:
        known = self.known.get(id(tensor))
        return known if type(known) is MadeTensor and known.tensor() is tensor else None

    def _refer(self, call: Call, tensor: Any) -> MadeTensor | HeldTensor:
        known = self.known.get(id(tensor))
        if type(known) is MadeTensor and known.tensor() is tensor:
            call.needs_gradients |= known.call.needs_gradients
            if known.requires_grad:
                call.sources.append(known.call)
        else:
            if not (type(known) is HeldTensor and self._is_current(known, tensor)):
                known = self._hold(tensor, call)
            if known.maker:
                call.sources.append(known.maker)
        call.inputs.append(known)
        return known

    def begin(self, call: Call, args: Any, kwargs: Any) -> None:
        """Add a call that is about to run, with a reference in the place of each tensor among its arguments."""
        call.args, call.kwargs = list(args), dict(kwargs)
        for place, each in enumerate(args):
            if type(each) is torch.Tensor:
                call.args[place] = self._refer(call, each)
            elif type(each) not in PLAIN:
                call.args[place] = pack(each, partial(self._refer, call))
        for name in kwargs:
            if type(kwargs[name]) not in PLAIN:
                call.kwargs[name] = pack(kwargs[name], partial(self._refer, call))
        self.calls.append(call)

    def end(self, call: Call, result: Any) -> None:
        call.end_node = private.next_sequence_number()
        call.results = results = []
        for tensor in (result,) if type(result) is torch.Tensor else () if result is None else tensors_in(result):
            made = MadeTensor(call, Reference(tensor), private.version(tensor), tensor.requires_grad)
            self.known[id(tensor)] = made
            if not tensor.ndim and tensor.dtype.is_floating_point:
                made.scalar = tensor.detach()
            results.append(made)
        if call.cuts and call.losses and self.calls[-1:] == [call]:  # It held a whole step, checked by now.
            self.clear()
        elif call.role == "python":
            for each in call.inputs:
                if type(each) is HeldTensor and each.version != private.version(each.tensor):
                    self._has_overwritten, self._copied_up_to = True, _LARGEST_COPY

    def _hold(self, tensor: Any, call: Call) -> HeldTensor:
        held = HeldTensor(tensor, private.version(tensor), tensor.requires_grad, self.backward_passes)
        self.known[id(tensor)] = held
        if held.requires_grad:
            if tensor.grad_fn is not None:
                node = held.node = private.sequence_number(tensor.grad_fn)
                maker = maker_of(node, self.calls)
                held.maker = maker if maker and maker.role == "python" else None
        elif private.has_plain_storage(tensor):
            self._unlisted.append(held)
            size = tensor.nbytes
            self.held_bytes += 0 if type(tensor) is torch.nn.Parameter else size
            limit = self._copied_up_to if call.role == "python" else self._copied_up_to and _SMALL
            if size <= (limit if call.moment.batch is None else max(limit, _SMALL)):
                _copy(held)
        return held

    def _is_current(self, held: HeldTensor, tensor: Any) -> bool:
        """Return whether it is as it was held. After a backward pass, the next batch may come in the same buffer."""
        now = private.version(tensor), tensor.requires_grad, self.backward_passes
        return (held.version, held.requires_grad, held.passes_before) == now

    def _sharing(self, tensor: Any) -> list[HeldTensor]:
        """Return the held tensors with the same storage."""
        while self._unlisted:
            held = self._unlisted.pop()
            self._held.setdefault(private.storage_key(held.tensor), []).append(held)
        return self._held.get(private.storage_key(tensor), []) if private.has_plain_storage(tensor) else []

    def before_write(self, tensor: Any, is_recorded: bool) -> bool:
        """Return whether the tensor is one from outside, which is then copied first."""
        sharing = self._sharing(tensor)
        for held in sharing:
            if held.copy is None and held.tensor.nbytes <= _LARGEST_COPY:
                _copy(held)
            if not is_recorded:
                self.known.pop(id(held.tensor), None)
        return bool(sharing)

    def take_as_result(self, target: Any) -> None:
        """Note that the latest call has changed its first argument and given nothing back."""
        self.calls[-1].gives_target = True
        self.end(self.calls[-1], target)

    def wrote_outside(self) -> None:
        """Note that the latest call has changed a tensor from outside. It may be a buffer, which a replay rewinds."""
        for made in self.calls[-1].results:
            made.version = None

    def not_repeated(self, tensor: Any) -> None:
        """Note that a collective op changes the tensor. A replay leaves that out, and takes the result as it came."""
        if made := self.made(tensor):
            made.version = None
            if made.scalar is None and not made.requires_grad:
                del self.known[id(tensor)]

    def note_classes(self, labels: Any) -> None:
        self.classes.append(labels)

    def backward_ended(self) -> None:
        self.backward_passes += 1

    def keep_tested(self, tensor: Any) -> None:
        """Keep a tensor that the program is testing for NaNs, in the place of the last such."""
        if self._tested:
            self._tested.tested = None
        self._tested = self.made(tensor)
        if self._tested:
            self._tested.tested = tensor.detach()

    def cut(self, is_early: bool = False) -> bool:
        """Drop what has been checked, and return whether gradients passed through ops that were not recorded.

        An early cut falls inside a step, so it spares the latest results as well.
        """
        spent = self._differentiated()
        had_unseen_ops = self._has_unseen_ops
        self._has_unseen_ops &= is_early
        if not is_early:
            if len(spent) < len(self.calls):
                spent |= self._kept_alive_by_itself()
            self._copied_up_to = _LARGEST_COPY if self._has_overwritten else _SMALL * (self.backward_passes != 1)
            self.most_bytes, self.most_calls = _MOST_BYTES, _MOST_CALLS
            self._first_node = private.next_sequence_number()
            self.classes.clear()
        if len(spent) == len(self.calls) and not is_early and (not spent or self.calls[-1].end_node is not None):
            self._keep_only(set())
        else:
            self._drop(set(self.calls), spent, self._recent(spent) if is_early else set(), ages=not is_early)
        self.backward_passes = 0
        return had_unseen_ops

    def drop_batch(self, calls: list[Call]) -> None:
        """Drop calls that trained nothing, but not those with a live result: a teacher's, or the next batch."""
        live = {each for each in calls[-_RECENT:] if each.cuts < _MOST_CUTS and _has_live_tensor(each)}
        self._drop(set(calls), set(), live, ages=True)

    def begin_at(self, call: Call) -> None:
        """Drop the batches that led to this call, which was given nothing bad, so that a long loop replays briefly."""
        is_of_step = call.moment.batch is None
        earlier = {x for x in self.calls if x.moment != call.moment and (x.moment.batch is None) == is_of_step}
        made = {x: x.real() for x in call.inputs if type(x) is MadeTensor and x.call in earlier}
        are_intact = (real is not None and x.version == private.version(real) for x, real in made.items())
        if made and all(are_intact) and not any(each.requires_grad for each in made):
            call.refer_to({each: self._hold(real, call) for each, real in made.items()})
            self._drop(earlier, set(), set(), ages=False)

    def clear(self) -> None:
        self._keep_only(set())
        self.backward_passes = 0
        self._has_unseen_ops = False
        self.classes.clear()

    def _kept_alive_by_itself(self) -> set[Call]:
        """Return the calls that go on from a checked step's graph and give a held tensor, as `loss.float()` does.

        The recording keeps such a result alive, so that is no sign of a backward pass to come.
        """
        held: set[int] = set()
        on_old_graph: set[Call] = set()
        for call in self.calls:
            own = [each for each in call.inputs if type(each) is HeldTensor]
            held.update(id(each.tensor) for each in own)
            is_old = any(each.node is not None and not each.maker and each.node < self._first_node for each in own)
            if is_old or not on_old_graph.isdisjoint(call.sources):
                on_old_graph.add(call)
        return {call for call in on_old_graph if any(id(each.tensor()) in held for each in call.results)}

    def _recent(self, finished: set[Call]) -> set[Call]:
        """Return the latest calls that have a live result and owe nothing to the `finished` ones."""
        finished = set(finished)
        for call in self.calls:
            if call.needs_gradients or not finished.isdisjoint(makers_of_inputs(call)):
                finished.add(call)
        latest = (each for each in self.calls[-_RECENT:] if each not in finished and each.cuts < _MOST_CUTS)
        return set(filter(_has_live_tensor, latest))

    def _drop(self, going: set[Call], spent: set[Call], kept: set[Call], ages: bool) -> None:
        """Drop these, except a call that is still running and what a later backward pass may yet go through."""
        for call in self.calls:
            if not spent.isdisjoint(call.sources):
                spent.add(call)
            call.cuts += ages and call in going
            if call not in going or call.end_node is None or (call not in spent and _awaits_backward(call)):
                kept.add(call)
        for call in reversed(self.calls) if kept else ():
            if call in kept:
                kept.update(makers_of_inputs(call))
        if any(call.cuts > _LONGEST_CHAIN and call in going for call in kept):  # As in sampling, it has no end.
            kept = {call for call in kept if call not in going or call.end_node is None}
        self._keep_only(kept)

    def _keep_only(self, kept: set[Call]) -> None:
        for call in self.calls:
            if call not in kept:
                for made in () if call.needs_gradients else call.results:
                    if made.scalar is None and (tensor := made.tensor()) is not None:
                        self._note_outliving(tensor, call)
                # A call and its results refer to each other, which would keep the batch until a collection.
                call.args, call.kwargs, call.inputs, call.sources, call.results = (), None, [], [], ()
        self._held, self._unlisted, self.held_bytes, self._tested = {}, [], 0, None
        if not kept:
            self.calls, self.known = [], {}
            return
        self.calls = [call for call in self.calls if call in kept]
        self.known = {key: each for key, each in self.known.items() if type(each) is MadeTensor and each.call in kept}
        held = {each for call in self.calls for each in call.inputs if type(each) is HeldTensor}
        self._unlisted = [each for each in held if not each.requires_grad and private.has_plain_storage(each.tensor)]
        self.held_bytes = sum(each.tensor.nbytes for each in self._unlisted if type(each.tensor) is torch.Tensor)

    def _note_outliving(self, tensor: Any, call: Call) -> None:
        if tensor.dtype.is_floating_point and private.has_plain_storage(tensor) and not self._sharing(tensor):
            self._on_outliving(tensor, call.name, call.stack)

    def _differentiated(self) -> set[Call]:
        """Return the calls whose graph a backward pass has freed, and note if one went through unrecorded ops."""
        spent: set[Call] = set()
        for call in reversed(self.calls):
            if call.losses or call.is_reached:
                for source in call.sources:
                    source.is_reached = True
                if call.frees_graph or call in spent:
                    spent |= {call, *call.sources}
                for each in call.inputs:
                    if type(each) is HeldTensor and each.node is not None and not each.maker:
                        self._has_unseen_ops |= each.node >= self._first_node
        return spent


def _has_live_tensor(call: Call) -> bool:
    return any(each.scalar is None and each.tensor() is not None for each in call.results)


def _awaits_backward(call: Call) -> bool:
    """Return whether it may yet be differentiated, as a GAN's generator is after the discriminator's update.

    A call such as `weight.to(device)` may give the weight itself, which lives on and awaits nothing.
    """
    results = (each.tensor() for each in call.results if each.requires_grad)
    is_live = any(each is not None and type(each) is not torch.nn.Parameter for each in results)
    return is_live and call.cuts <= _MOST_CUTS


def _copy(held: HeldTensor) -> None:
    with private.no_dispatch_modes():
        held.copy = memory.copy_beside(held.tensor)
