"""This sets the adapter aside for the length of a replay, and puts it back afterwards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ....agent.contract import Agent, Nesting, Suspect
from ....tensors.limits import MIB
from ..compiler import Compiler
from ..models import Models
from ..origins.provenance import Provenance
from ..origins.tracer import Tracer
from .entries import Entry, Held, Made
from .guard import Guard
from .player import SHOWN_BYTES, Replay

_NOT_ALL_SHOWN = f"Some of the step's activations and gradients were left out: the limit is {SHOWN_BYTES // MIB} MiB."


class Replayer:
    """It makes each replay, and runs one at a time."""

    def __init__(self, agent: Agent, nesting: Nesting, models: Models, tracer: Tracer, compiler: Compiler) -> None:
        self.show_loss: Callable[[Any, Any], None] = lambda real, replayed: None
        self.replay: Replay | None = None  # This is the one that is running.
        self._agent, self._nesting, self._models = agent, nesting, models
        self._tracer, self._compiler = tracer, compiler

    def new_tracer(self, guard: Guard) -> Tracer:
        live = self._tracer.provenance
        tracer = Tracer(self._agent, self._nesting, Provenance(live.weight_source, live), guard)
        tracer.is_tracing = True
        return tracer

    def new(self, entries: Sequence[Entry], suspect: Any, guard: Guard | None = None, shows: bool = True) -> Replay:
        """Without a `guard` of the caller's, the other ranks take no part."""
        guard = guard or Guard(lambda: False, saves=True)
        replay = Replay(list(entries), self.new_tracer(guard), guard, suspect, shows and self._agent.setup.shows_faults)
        # The program's own code may read any gradient. Clipping can do without those that are finite.
        is_read = any(each.name == "grad" or (each.losses and each.role == "call") for each in entries)
        replay.keeps_gradients = is_read or self._models.is_sharded or suspect is None or isinstance(suspect, Made)
        return replay

    def play(self, replay: Replay, with_backward: bool) -> Replay:
        nesting, was_on, models = self._nesting, self._tracer.is_on, self._models
        outer = nesting.depth, nesting.in_model, nesting.layer
        self.replay, nesting.depth, nesting.in_model, nesting.layer = replay, 0, False, ""
        self._tracer.turn(False)
        try:
            with self._compiler.eager(replay.tracer.is_tracing), models.buffers.rewound():
                replay.run(with_backward, [weight for weight, _ in models.weight_names.items()], self.show_loss)
        finally:
            self._tracer.turn(was_on)
            self.replay, (nesting.depth, nesting.in_model, nesting.layer) = None, outer
        if replay.shows:
            self._agent.listing.notice("replayed", _NOT_ALL_SHOWN if replay.has_overflowed else "")
        return replay

    def raises_again(self, entries: Sequence[Entry], substitutes: Mapping[Held, Any]) -> bool | None:
        """This is `recurs` for an exception."""
        replay = self.new(entries, None, shows=False)
        replay.substitutes = substitutes
        self.play(replay, with_backward=False)
        return None if replay.failure else replay.has_raised_again

    def recurs(self, bad: Suspect, entries: Sequence[Entry], substitutes: Mapping[Held, Any]) -> bool | None:
        """Runs one pass again on other rows, and says whether the fault comes again. None means that it failed."""
        replay = self.new(entries, bad.tensor, shows=False)
        replay.substitutes = substitutes
        self.play(replay, with_backward=bad.kind != "loss")
        if replay.failure:
            return None
        if bad.tensor is None:  # The program has died of it.
            return bool((latest := replay.tracer.provenance.latest) and latest.flaws.nan)
        return replay.has_bad_gradient if bad.kind == "gradient" else replay.found is not None
