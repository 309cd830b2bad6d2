"""A recording holds the entries since the latest check, and the tensors from outside that they were given."""

import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ....tensors.limits import MIB
from .. import private
from .entries import Entry, Held, Made, pack, tensors_in

_ALWAYS_COPIED = 1 * MIB  # NumPy can overwrite a tensor without a trace, so a small one is copied as it comes.
_COPIED_BEFORE_WRITE = 256 * MIB
_HELD_BYTES = 32 * MIB
_MOST_ENTRIES = 20_000
_MOST_CUTS = 2
_RECENT = 64

UNSEEN_OPS = "gradients pass through ops that run outside any module and out of Python's sight"


class Recording:
    """It knows, for each tensor that the step's top level has used, the entry that made it or the value it had."""

    def __init__(self, on_outliving: Callable[[Any, Entry], None]) -> None:
        """`on_outliving` is told of each tensor that is still alive when its entry is dropped."""
        self.entries: list[Entry] = []
        self.known: dict[int, Made | Held] = {}
        self.has_backward = False
        self.obstacle = ""  # This says why the entries are not the whole step, if they are known not to be.
        self._on_outliving = on_outliving
        self._held: dict[int, list[Held]] = {}  # The key is the storage.
        self._held_bytes = 0
        self._tested: Made | None = None
        self._room = 1
        self._first_node = private.next_sequence_number()
        # Until a step has shown that no module overwrites its input, large inputs are copied too.
        self._may_overwrite, self._has_overwritten = True, False

    def is_full(self, is_call: bool) -> bool:
        """Bytes count only when a module is called, so that a step with a single large batch is not checked twice."""
        return len(self.entries) > _MOST_ENTRIES * self._room or (
            is_call and self._held_bytes > _HELD_BYTES * self._room
        )

    def make_room(self) -> None:
        """What is left is still needed."""
        while self.is_full(is_call=True):
            self._room *= 2

    def made(self, tensor: Any) -> Made | None:
        known = self.known.get(id(tensor))
        return known if type(known) is Made and known.tensor() is tensor else None

    def begin(self, entry: Entry, args: Any, kwargs: Any) -> None:
        def refer(tensor: Any) -> Made | Held:
            known = self.known.get(id(tensor))
            if type(known) is Made and known.tensor() is tensor:
                entry.needs_gradients |= known.entry.needs_gradients
            elif not (type(known) is Held and _is_current(known, tensor)):
                known = self._hold(tensor, entry.role == "call" and self._may_overwrite)
            entry.inputs.append(known)
            return known

        entry.args = [pack(each, refer) for each in args]
        entry.kwargs = {name: pack(each, refer) for name, each in kwargs.items()}
        self.entries.append(entry)

    def end(self, entry: Entry, result: Any) -> None:
        entry.end_node = private.next_sequence_number()
        for tensor in (result,) if isinstance(result, torch.Tensor) else tensors_in(result):
            made = Made(entry, weakref.ref(tensor), private.version(tensor), tensor.requires_grad)
            if not tensor.dim() and tensor.is_floating_point():
                made.scalar = tensor.detach()
            entry.results.append(made)
            self.known[id(tensor)] = made
        if entry.cuts and entry.losses and self.entries[-1:] == [entry]:  # It held a whole step, checked by now.
            self.clear()
        elif entry.role == "call":
            for each in entry.inputs:
                if type(each) is Held and each.version != private.version(each.tensor):
                    self._may_overwrite = self._has_overwritten = True

    def backward_ended(self) -> None:
        """The next batch may arrive in the same buffer."""
        self.has_backward = True
        self.known = {key: each for key, each in self.known.items() if type(each) is Made}

    def _hold(self, tensor: Any, may_be_overwritten: bool) -> Held:
        node = tensor.grad_fn and private.sequence_number(tensor.grad_fn)
        held = self.known[id(tensor)] = Held(tensor, private.version(tensor), tensor.requires_grad, node)
        if node is not None:
            calls = (each for each in reversed(self.entries) if each.role == "call")
            held.maker = next((each for each in calls if each.first_node <= node < (each.end_node or 0)), None)
        elif not held.requires_grad and _is_plain(tensor):
            size = tensor.nbytes
            self._held_bytes += 0 if isinstance(tensor, torch.nn.Parameter) else size
            self._held.setdefault(private.storage_key(tensor), []).append(held)
            if size <= _ALWAYS_COPIED or (may_be_overwritten and size <= _COPIED_BEFORE_WRITE):
                _copy(held)
        return held

    def before_write(self, tensor: Any, is_recorded: bool) -> bool:
        """Says whether the tensor is one from outside, which is then copied first."""
        sharing = self._held.get(private.storage_key(tensor), ()) if self._held and _is_plain(tensor) else ()
        for held in sharing:
            if held.copy is None and held.tensor.nbytes <= _COPIED_BEFORE_WRITE:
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
        self._drop(set(self.entries), spent, self._recent(spent) if is_early else set(), ages=not is_early)
        self.has_backward = False
        if not is_early:
            self._room, self._may_overwrite, self._first_node = 1, self._has_overwritten, private.next_sequence_number()

    def drop_batch(self, entries: list[Entry]) -> None:
        """These belong to a batch that trained nothing, but the last of them may be preparing the next batch."""
        self._drop(set(entries), set(), self._recent({each for each in entries if each.is_model}), ages=True)

    def _recent(self, finished: set[Entry]) -> set[Entry]:
        """Gives the latest entries that have a live result and owe nothing to the `finished` ones."""
        finished = set(finished)
        for entry in self.entries:
            if entry.needs_gradients or not finished.isdisjoint(sources_of(entry)):
                finished.add(entry)
        latest = (each for each in self.entries[-_RECENT:] if each not in finished and each.cuts < _MOST_CUTS)
        return {entry for entry in latest if any(each.tensor() is not None for each in entry.results)}

    def _drop(self, going: set[Entry], spent: set[Entry], kept: set[Entry], ages: bool) -> None:
        """A call that is still running stays, and so does what a later backward pass may yet go through."""
        for entry in self.entries:
            if entry not in spent and not spent.isdisjoint(_differentiable_sources(entry)):
                spent.add(entry)
            entry.cuts += ages and entry in going
            if entry not in going or entry.end_node is None or (entry not in spent and _awaits_backward(entry)):
                kept.add(entry)
        for entry in reversed(self.entries) if kept else ():
            if entry in kept:
                kept.update(sources_of(entry))
        for entry in self.entries:
            if entry not in kept:
                self._forget(entry)
        self._keep_only(kept)

    def clear(self) -> None:
        for entry in self.entries:
            entry.let_go()
        self._keep_only(())
        self.has_backward, self.obstacle = False, ""

    def _forget(self, entry: Entry) -> None:
        for made in () if entry.needs_gradients else entry.results:
            tensor: Any = made.tensor()
            is_float = made.scalar is None and tensor is not None and _is_plain(tensor) and tensor.is_floating_point()
            if is_float and private.storage_key(tensor) not in self._held:
                self._on_outliving(tensor, entry)
        entry.let_go()

    def _keep_only(self, kept: Collection[Entry]) -> None:
        self._held, self._held_bytes, self._tested = {}, 0, None
        if not kept:
            self.entries, self.known = [], {}
            return
        self.entries = [entry for entry in self.entries if entry in kept]
        self.known = {key: each for key, each in self.known.items() if type(each) is Made and each.entry in kept}
        for held in {each for entry in self.entries for each in entry.inputs if type(each) is Held}:
            if not held.requires_grad and _is_plain(held.tensor):
                self._held.setdefault(private.storage_key(held.tensor), []).append(held)
                self._held_bytes += held.tensor.nbytes

    def _differentiated(self) -> set[Entry]:
        """Gives the entries whose graph a backward pass has freed, and notes if one went through unrecorded ops."""
        reached: set[Entry] = set()
        spent: set[Entry] = set()
        for entry in reversed(self.entries):
            if entry.losses or entry in reached:
                sources = list(_differentiable_sources(entry))
                reached.update(sources)
                if entry.frees_graph or entry in spent:
                    spent.update(sources, [entry])
                for each in entry.inputs:
                    if type(each) is Held and each.maker is None and (each.node or -1) >= self._first_node:
                        self.obstacle = UNSEEN_OPS
        return spent


def sources_of(entry: Entry) -> Iterator[Entry]:
    return filter(None, (each.entry if isinstance(each, Made) else each.maker for each in entry.inputs))


def _differentiable_sources(entry: Entry) -> Iterator[Entry]:
    for each in entry.inputs:
        if each.requires_grad and (source := each.entry if isinstance(each, Made) else each.maker):
            yield source


def _awaits_backward(entry: Entry) -> bool:
    """A GAN's generator is called before the discriminator's update, and differentiated after it."""
    return entry.cuts <= _MOST_CUTS and any(each.requires_grad and each.tensor() is not None for each in entry.results)


def _is_plain(tensor: Any) -> bool:
    return private.is_dense(tensor) and (type(tensor) is torch.Tensor or not private.has_own_dispatch(type(tensor)))


def _is_current(held: Held, tensor: Any) -> bool:
    return bool(held.version == private.version(tensor) and held.requires_grad == tensor.requires_grad)


def _copy(held: Held) -> None:
    with private.no_dispatch_modes():
        held.copy = held.tensor.clone()
