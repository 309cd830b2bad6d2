"""Recording a run for `tb-debugger diff`: each tensor's digest and line, in the order of execution."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import structs

from ..saved.digests import Digested, digest_of, fingerprint_of
from ..saved.run_format import Entry, RecordedStep, Role
from ..schema.catalog import INPUT_SUFFIX, MADE_HERE, Kind, Line, TensorInfo, library_line, user_line
from ..tensors import limits
from .contract import HasGlobalGenerators, LocatesUpdates
from .program import Program
from .stacks import current_stack
from .steps import Crossed, Phase
from .values import State, Value

_ROLES: dict[Kind | None, Role] = {
    "input": "input",
    "labels": "labels",
    "activation": "output",
    "watch": "output",
    "loss": "loss",
    "gradient": "output_gradient",
    "weight_gradient": "weight_gradient",
}
_MOST_TURNS = 256
_INSIDE_OPTIMIZER = re.compile(r"[/\\]optim(izers?)?[/\\.]")  # The line that calls an optimizer says more than these.


class Store(Protocol):
    """Where the digests go."""

    @property
    def is_full(self) -> bool: ...
    def has(self, fingerprint: str) -> bool: ...
    def add(self, digests: Mapping[str, Digested], entries: int) -> None: ...
    def end(self) -> None:
        """Finish the recording and end the program, since the steps that are wanted are over."""


@dataclass
class _Pass:
    """One forward and backward pass, with the updates that follow from it."""

    part: int
    entries: dict[tuple[Role, str], Entry] = field(default_factory=dict)
    turns: Counter[str] = field(default_factory=Counter)  # Each name has been reported this often.
    roles: set[Role] = field(default_factory=set)
    layer_inputs: dict[str, str] = field(default_factory=dict)  # By layer, the fingerprint of its first argument.
    unstored: dict[str, Digested] = field(default_factory=dict)  # Nothing is stored of a pass that comes to nothing.
    is_interrupted: bool = False  # Evaluation has run since it began.

    def add(self, entry: Entry) -> None:
        """Add an entry, numbered if its name has come before: a graph's loop reports the same in each of its turns."""
        name = entry.name if self.turns[entry.name] == 1 else f"{entry.name}#{self.turns[entry.name]}"
        self.entries[entry.role, name] = structs.replace(entry, name=name)
        self.roles.add(entry.role)


class RunRecorder:
    """The session's `Observer` under `tb-debugger record`, which gathers the wanted steps."""

    def __init__(self, program: Program, wanted: range, store: Store) -> None:
        self.steps: list[RecordedStep] = []
        self._program, self._wanted, self._store = program, wanted, store
        self._followed: tuple[str, int] | None = None  # How steps are counted, and the number of the latest.
        self._step: RecordedStep | None = None
        self._passes: list[_Pass] = []
        self._trial: _Pass | None = None  # This evaluation batch may turn out to be the step's pass.
        self._state: dict[str, str] = {}  # By weight or buffer, the fingerprint that was recorded last.
        self._update_stack: tuple[Line, ...] = ()
        self._has_trained = self._has_updated = False

    @property
    def wants_tensors(self) -> bool:
        steps = self._program.steps
        return steps.moment.step in self._wanted and (steps.may_be_promoted or not steps.is_evaluating)

    def moved(self, boundaries: Crossed) -> None:
        self._promote() if "promoted" in boundaries else self._follow()

    def _follow(self) -> None:
        steps = self._program.steps
        if steps.is_evaluating:
            if self._trial is None or self._trial.part != steps.moment.batch:
                self._trial = _Pass(steps.moment.batch or 0)
            for each in self._passes[-1:]:
                each.is_interrupted = True
            return
        self._trial = None
        if steps.phase is Phase.WAITING:
            return
        if self._followed != (now := (steps.ends_at, steps.moment.step)):
            self._move_to(*now)
        if self._step:
            self._note_start(("weight", "buffer"))

    def _move_to(self, ends_at: str, number: int) -> None:
        is_recounted = self._followed is not None and self._followed[0] != ends_at
        self._followed = ends_at, number
        if is_recounted:  # The first optimizer or `tbdbg.step` has begun the count again. Earlier calls were no steps.
            self.steps.clear()
            if not (self._step and self._step.number == 0 and any("loss" in each.roles for each in self._passes)):
                self._step, self._state = None, {}
            elif number == 0:
                return
        self._close_step()
        self._has_trained |= ends_at != "call"
        if number in self._wanted and not self._store.is_full:
            self._program.program_step.read(at_once=True)
            self._step = RecordedStep(number, [], [], self._program.program_step.at(number))
            self._passes, self._update_stack, self._has_updated = [], (), False
            self._step.start += self._changed_state("weight", "buffer")
        elif self._has_trained and number >= self._wanted.start:  # Until then, the count may yet begin again.
            self._store.end()

    def _promote(self) -> None:
        """Take the latest evaluation batch for the step's pass, since it has led to an update."""
        trial = self._trial
        self._follow()
        if self._step and trial:
            trial.part = self._program.steps.moment.part
            self._passes = [*(each for each in self._passes if "loss" in each.roles), trial]

    def tensor_computed(self, name: str, value: Value) -> None:
        info = self._program.publisher.known(name)
        role = _ROLES.get(info.kind if info else None)
        is_layer_input = info is None and name.endswith(INPUT_SUFFIX)
        if not (role or is_layer_input) or (current := self._pass_for(role, name)) is None:
            return
        current.turns[name] += 1
        if current.turns[name] > _MOST_TURNS:
            self._program.publisher.notice("turns", "A loop has too many turns to record.")
            return
        if (fingerprint := self._digest(value, current.unstored)) is None:
            return
        if info and role:
            current.add(structs.replace(self._entry(role, info, fingerprint, current), is_tracked=value.is_tracked))
        else:
            current.layer_inputs[name.removesuffix(INPUT_SUFFIX)] = fingerprint
            # A Keras model that is given NumPy arrays reports no input, so its first layer's stands for that.
            if current.roles.isdisjoint(("input", "output")):
                info = TensorInfo(name, "input", stack=current_stack())
                current.add(self._entry("input", info, fingerprint, current))

    def _pass_for(self, role: Role | None, name: str) -> _Pass | None:
        steps, passes = self._program.steps, self._passes
        if steps.is_evaluating:
            return self._trial if self.wants_tensors else None
        if self._step is None:
            return None
        if passes and role == "input" and passes[-1].is_interrupted and (role, name) in passes[-1].entries:
            passes[-1:] = [passes[-1]] if "loss" in passes[-1].roles else []  # Else it was the start of an evaluation.
        # One compiled function may hold several passes and updates, all under one number.
        is_after_gradients = passes and role != "weight_gradient" and "weight_gradient" in passes[-1].roles
        if not passes or passes[-1].part != steps.moment.part or is_after_gradients:
            self._store_last_pass()
            if self._store.is_full:
                self._close_step(is_cut=True)
                return None
            passes.append(_Pass(steps.moment.part))
        return passes[-1]

    def _entry(self, role: Role, info: TensorInfo, fingerprint: str, current: _Pass) -> Entry:
        called_by = library_line(each for each in info.stack if each.function != MADE_HERE)
        entry = Entry(role, info.name, fingerprint, info.op, "", user_line(info.stack), called_by)
        if role in ("output_gradient", "weight_gradient"):
            return entry
        layer = info.name
        while layer and layer not in current.layer_inputs:  # A layer's later outputs have longer names.
            layer = layer.rpartition(".")[0]
        kind_of = self._program.publisher.catalog.kind_of
        states = (each.generator_state() for each in HasGlobalGenerators.among(self._program.adapters))
        return structs.replace(
            entry,
            is_container=info.is_container,
            given=current.layer_inputs.get(layer, "") if info.kind == "activation" else "",
            weights=tuple(each for each in info.inputs if kind_of(each) == "weight"),
            generator=zlib.crc32(b"".join(states)),
        )

    def backward_began(self) -> None:
        self._has_trained |= not self._program.steps.is_evaluating

    def gradients_ready(self, traced: tuple[Line, ...]) -> None:
        """Note the state ahead of the update. By now even a layer that is built in its first call has weights."""
        if self._step is None or self._program.steps.is_evaluating:
            return
        self._note_start(("weight",))
        averages = (each.read() for each in self._program.state() if each.kind == "optimizer")
        norm = math.hypot(*(each.norm() for each in averages if math.prod(each.shape) > 1 and "float" in each.dtype))
        self._update_stack = traced or current_stack()
        if not self._has_updated and math.isfinite(norm):
            self._step.optimizer_norm = norm

    def update_ended(self) -> None:
        if self._step:
            stacks = (each.update_stack() for each in LocatesUpdates.among(self._program.adapters))
            self._note_updates(next(filter(user_line, [*stacks, self._update_stack]), current_stack()))
            self._has_updated = True

    def finish(self, has_failed: bool) -> None:
        """Close the last step of a program that has ended by itself."""
        self._close_step(is_cut=has_failed and self._program.steps.phase not in (Phase.UPDATED, Phase.WAITING))

    def _close_step(self, is_cut: bool = False) -> None:
        if (step := self._step) is None:
            return
        if not (self._has_updated or is_cut):  # The program has updated its weights without an optimizer, if at all.
            self._note_updates(self._update_stack)
        self._store_last_pass()
        step.passes, step.is_cut = [list(each.entries.values()) for each in self._passes if each.entries], is_cut
        self.steps += [step] if step.passes else []
        self._step, self._passes = None, []

    def _store_last_pass(self) -> None:
        for each in self._passes[-1:]:
            self._store.add(each.unstored, len(each.entries))
            each.unstored = {}

    def _note_start(self, kinds: tuple[Kind, ...]) -> None:
        """Add what has come to be known since the step began, such as the weights of a second model."""
        assert self._step is not None
        new = [each for each in self._program.state() if each.kind in kinds and each.name not in self._state]
        self._step.start += self._changed_state("weight", "buffer", new)

    def _note_updates(self, stack: tuple[Line, ...]) -> None:
        """Put each changed weight behind the last pass that gave it a gradient. Any later pass used its new value."""
        known = [each for each in self._program.state() if each.name in self._state]
        for entry in self._changed_state("updated_weight", "updated_buffer", known) if self._passes else ():
            gradient = "weight_gradient", f"{entry.name}.grad"
            if entry.role == "updated_weight" and user_line(stack):
                callers = (each for each in stack if not (each.library and _INSIDE_OPTIMIZER.search(each.file)))
                entry = structs.replace(entry, line=user_line(stack), library_line=library_line(callers))
            owner = next((each for each in reversed(self._passes) if gradient in each.entries), self._passes[-1])
            owner.entries[entry.role, entry.name] = entry

    def _changed_state(self, of_weight: Role, of_buffer: Role, state: Iterable[State] | None = None) -> list[Entry]:
        entries, digests = [], dict[str, Digested]()
        for item in list(self._program.state()) if state is None else state:
            fingerprint = self._digest(item.read(), digests) if item.kind in ("weight", "buffer") else None
            if fingerprint and fingerprint != self._state.get(item.name):
                self._state[item.name] = fingerprint
                info = self._program.publisher.known(item.name) or TensorInfo(item.name, item.kind)
                role = of_weight if item.kind == "weight" else of_buffer
                entries.append(Entry(role, item.name, fingerprint, info.op, item.layer, user_line(info.stack)))
        self._store.add(digests, len(entries))
        return entries

    def _digest(self, value: Value, unstored: dict[str, Digested]) -> str | None:
        """Return the value's fingerprint, or None if it has more axes than NumPy can hold."""
        if len(value.shape) >= limits.RANK:
            return None
        fingerprint = fingerprint_of(array := value.numpy())
        if fingerprint not in unstored and not self._store.has(fingerprint):
            unstored[fingerprint] = digest_of(array)
        return fingerprint
