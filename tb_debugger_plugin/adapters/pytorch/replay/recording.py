"""A recording holds the entries since the latest check, and the tensors from outside that they were given."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ....tensors.limits import MIB
from ...common.identity import Reference
from .. import memory, private
from .entries import PLAIN, Entry, Held, Made, makers_of_inputs, pack, tensors_in

_SMALL = 1 * MIB
_LARGEST_COPY = 256 * MIB
_MOST_BYTES = 32 * MIB
_MOST_ENTRIES = 20_000
_MOST_CUTS = 2
_LONGEST_CHAIN = 8  # An entry that later ones build on is kept through this many checks or batches.
_RECENT = 64

UNSEEN_OPS = "gradients pass through ops that run outside any module and out of Python's sight"


class Recording:
    """It knows, for each tensor that the step's top level has used, the entry that made it or the value it had."""

    def __init__(self, on_outliving: Callable[[Any, Entry], None]) -> None:
        """`on_outliving` is told of each tensor that is still alive when its entry is dropped."""
        self.entries: list[Entry] = []
        self.known: dict[int, Made | Held] = {}
        self.classes: deque[Any] = deque(maxlen=_RECENT)  # The program has made one-hot labels of these.
        self.backward_passes = 0
        self.obstacle = ""  # This says why the entries are not the whole step, if they are known not to be.
        self.held_bytes = 0
        self.most_bytes, self.most_entries = _MOST_BYTES, _MOST_ENTRIES
        self._on_outliving = on_outliving
        self._held: dict[int, list[Held]] = {}  # The key is the storage. Most steps never need this table.
        self._unlisted: list[Held] = []
        self._tested: Made | None = None
        self._first_node = private.next_sequence_number()
        # Inputs up to this size are copied as they come. That is all of them until a step has shown that no module
        # overwrites its input. After that it is the small ones of a step with several batches, since NumPy can refill
        # a buffer without a trace. A write by a PyTorch op is seen in time anyway.
        self._copied_up_to = _LARGEST_COPY
        self._has_overwritten = False

    def make_room(self) -> None:
        """What is left is still needed."""
        self.most_bytes = max(self.most_bytes, 2 * self.held_bytes)
        self.most_entries = max(self.most_entries, 2 * len(self.entries))

    def made(self, tensor: Any) -> Made | None:
        known = self.known.get(id(tensor))
        return known if type(known) is Made and known.tensor() is tensor else None

    def begin(self, entry: Entry, args: Any, kwargs: Any) -> None:
        def refer(tensor: Any) -> Made | Held:
            known = self.known.get(id(tensor))
            if type(known) is Made and known.tensor() is tensor:
                entry.needs_gradients |= known.entry.needs_gradients
                if known.requires_grad:
                    entry.sources.append(known.entry)
            else:
                if not (type(known) is Held and self._is_current(known, tensor)):
                    known = self._hold(tensor, entry)
                if known.maker:
                    entry.sources.append(known.maker)
            entry.inputs.append(known)
            return known

        entry.args, entry.kwargs, tensor_class = list(args), dict(kwargs), torch.Tensor
        for place, each in enumerate(args):
            if type(each) not in PLAIN:
                entry.args[place] = refer(each) if type(each) is tensor_class else pack(each, refer)
        for name in kwargs:
            if type(kwargs[name]) not in PLAIN:
                entry.kwargs[name] = pack(kwargs[name], refer)
        self.entries.append(entry)

    def end(self, entry: Entry, result: Any) -> None:
        entry.end_node, results = private.next_sequence_number(), []
        for tensor in (result,) if type(result) is torch.Tensor else () if result is None else tensors_in(result):
            made = self.known[id(tensor)] = Made(
                entry, Reference(tensor), private.version(tensor), tensor.requires_grad
            )
            if not tensor.ndim and tensor.dtype.is_floating_point:
                made.scalar = tensor.detach()
            results.append(made)
        entry.results = results
        if entry.cuts and entry.losses and self.entries[-1:] == [entry]:  # It held a whole step, checked by now.
            self.clear()
        elif entry.role == "call":
            for each in entry.inputs:
                if type(each) is Held and each.version != private.version(each.tensor):
                    self._has_overwritten, self._copied_up_to = True, _LARGEST_COPY

    def _hold(self, tensor: Any, entry: Entry) -> Held:
        held = self.known[id(tensor)] = Held(
            tensor, private.version(tensor), tensor.requires_grad, self.backward_passes
        )
        if held.requires_grad:
            if tensor.grad_fn is not None:
                node = held.node = private.sequence_number(tensor.grad_fn)
                calls = (each for each in reversed(self.entries) if each.role == "call")
                held.maker = next((each for each in calls if each.first_node <= node < (each.end_node or 0)), None)
        elif private.has_plain_storage(tensor):
            self._unlisted.append(held)
            size = tensor.nbytes
            self.held_bytes += 0 if type(tensor) is torch.nn.Parameter else size
            limit = self._copied_up_to if entry.role == "call" else self._copied_up_to and _SMALL
            if size <= (limit if entry.moment.batch is None else max(limit, _SMALL)):
                _copy(held)
        return held

    def _is_current(self, held: Held, tensor: Any) -> bool:
        """After a backward pass, the next batch may arrive in the same buffer."""
        now = private.version(tensor), tensor.requires_grad, self.backward_passes
        return (held.version, held.requires_grad, held.passes_before) == now

    def _sharing(self, tensor: Any) -> list[Held]:
        """Gives the held tensors with the same storage."""
        while self._unlisted:
            held = self._unlisted.pop()
            self._held.setdefault(private.storage_key(held.tensor), []).append(held)
        return self._held.get(private.storage_key(tensor), []) if private.has_plain_storage(tensor) else []

    def before_write(self, tensor: Any, is_recorded: bool) -> bool:
        """Says whether the tensor is one from outside, which is then copied first."""
        sharing = self._sharing(tensor)
        for held in sharing:
            if held.copy is None and held.tensor.nbytes <= _LARGEST_COPY:
                _copy(held)
            if not is_recorded:
                self.known.pop(id(held.tensor), None)
        return bool(sharing)

    def keep_tested(self, tensor: Any) -> None:
        """Only the latest is kept."""
        if self._tested:
            self._tested.tested = None
        self._tested = self.made(tensor)
        if self._tested:
            self._tested.tested = tensor.detach()

    def cut(self, is_early: bool = False) -> None:
        """All so far has been checked. An early cut falls inside a step, so it spares the latest results as well."""
        spent = self._differentiated()
        if not is_early:
            self._copied_up_to = _LARGEST_COPY if self._has_overwritten else _SMALL * (self.backward_passes != 1)
            self.most_bytes, self.most_entries = _MOST_BYTES, _MOST_ENTRIES
            self._first_node = private.next_sequence_number()
            self.classes.clear()
        if len(spent) == len(self.entries) and not is_early and (not spent or self.entries[-1].end_node is not None):
            self._keep_only(set())
        else:
            self._drop(set(self.entries), spent, self._recent(spent) if is_early else set(), ages=not is_early)
        self.backward_passes = 0

    def drop_batch(self, entries: list[Entry]) -> None:
        """These trained nothing. But a live result may be a teacher's that a loss will use, or the next batch."""
        live = {each for each in entries[-_RECENT:] if each.cuts < _MOST_CUTS and _has_live_tensor(each)}
        self._drop(set(entries), set(), live, ages=True)

    def clear(self) -> None:
        self._keep_only(set())
        self.backward_passes, self.obstacle = 0, ""
        self.classes.clear()

    def _recent(self, finished: set[Entry]) -> set[Entry]:
        """Gives the latest entries that have a live result and owe nothing to the `finished` ones."""
        finished = set(finished)
        for entry in self.entries:
            if entry.needs_gradients or not finished.isdisjoint(makers_of_inputs(entry)):
                finished.add(entry)
        latest = (each for each in self.entries[-_RECENT:] if each not in finished and each.cuts < _MOST_CUTS)
        return set(filter(_has_live_tensor, latest))

    def _drop(self, going: set[Entry], spent: set[Entry], kept: set[Entry], ages: bool) -> None:
        """A call that is still running stays, and so does what a later backward pass may yet go through."""
        for entry in self.entries:
            if not spent.isdisjoint(entry.sources):
                spent.add(entry)
            entry.cuts += ages and entry in going
            if entry not in going or entry.end_node is None or (entry not in spent and _awaits_backward(entry)):
                kept.add(entry)
        for entry in reversed(self.entries) if kept else ():
            if entry in kept:
                kept.update(makers_of_inputs(entry))
        if any(entry.cuts > _LONGEST_CHAIN and entry in going for entry in kept):  # As in sampling, it has no end.
            kept = {entry for entry in kept if entry not in going or entry.end_node is None}
        self._keep_only(kept)

    def _keep_only(self, kept: set[Entry]) -> None:
        for entry in self.entries:
            if entry not in kept:
                for made in () if entry.needs_gradients else entry.results:
                    if made.scalar is None and (tensor := made.tensor()) is not None:
                        self._note_outliving(tensor, entry)
                # An entry and its results refer to each other, which would keep the batch until a collection.
                entry.args, entry.kwargs, entry.inputs, entry.sources, entry.results = (), None, [], [], ()
        self._held, self._unlisted, self.held_bytes, self._tested = {}, [], 0, None
        if not kept:
            self.entries, self.known = [], {}
            return
        self.entries = [entry for entry in self.entries if entry in kept]
        self.known = {key: each for key, each in self.known.items() if type(each) is Made and each.entry in kept}
        held = {each for entry in self.entries for each in entry.inputs if type(each) is Held}
        self._unlisted = [each for each in held if not each.requires_grad and private.has_plain_storage(each.tensor)]
        self.held_bytes = sum(each.tensor.nbytes for each in self._unlisted if type(each.tensor) is torch.Tensor)

    def _note_outliving(self, tensor: Any, entry: Entry) -> None:
        if tensor.dtype.is_floating_point and private.has_plain_storage(tensor) and not self._sharing(tensor):
            self._on_outliving(tensor, entry)

    def _differentiated(self) -> set[Entry]:
        """Gives the entries whose graph a backward pass has freed, and notes if one went through unrecorded ops."""
        spent: set[Entry] = set()
        for entry in reversed(self.entries):
            if entry.losses or entry.is_reached:
                for source in entry.sources:
                    source.is_reached = True
                if entry.frees_graph or entry in spent:
                    spent |= {entry, *entry.sources}
                for each in entry.inputs:
                    if (
                        type(each) is Held
                        and each.node is not None
                        and not each.maker
                        and each.node >= self._first_node
                    ):
                        self.obstacle = UNSEEN_OPS
        return spent


def _has_live_tensor(entry: Entry) -> bool:
    return any(each.scalar is None and each.tensor() is not None for each in entry.results)


def _awaits_backward(entry: Entry) -> bool:
    """A GAN's generator is called before the discriminator's update, and differentiated after it.

    A call such as `weight.to(device)` may give the weight itself, which lives on and awaits nothing.
    """
    results = (each.tensor() for each in entry.results if each.requires_grad)
    return entry.cuts <= _MOST_CUTS and any(
        each is not None and type(each) is not torch.nn.Parameter for each in results
    )


def _copy(held: Held) -> None:
    with private.no_dispatch_modes():
        held.copy = memory.copy_beside(held.tensor)
