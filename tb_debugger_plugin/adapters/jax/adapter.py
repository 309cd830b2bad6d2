"""This hooks JAX, and answers the agent's operations from the call that is running or that ran last."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import jax

from ...agent.contract import (
    Agent,
    CountsUpdates,
    FrameworkAdapter,
    JudgesSamples,
    KerasBackend,
    LocatesUpdates,
    OriginTrace,
    ReadsVariables,
    ReplayedPass,
    Replays,
    Restorable,
    RunsKeras,
    Suspect,
)
from ...agent.stacks import current_stack
from ...agent.values import State, Value
from ...schema.catalog import Line, TensorInfo
from ..common.imports import ImportWatcher
from ..common.patches import Patches
from . import lines, private
from .origins import finder
from .origins.batches import Rows
from .origins.checks import Checks, is_flawed
from .restoring import settings_of
from .running.ahead import AheadOfTime
from .running.eager import EagerGradients
from .running.entries import Entries
from .running.holdings import Holdings, Model
from .running.runner import Runner
from .tracing import taps
from .tracing.backend import JaxBackend, is_marking
from .tracing.flax_modules import FlaxModules
from .tracing.gradients import watch_gradients
from .tracing.jitted import watch_jit
from .values import value_of_array

_UNSEEN = "A gradient is computed where the debugger cannot check it, such as under pmap or under a vmap outside jit."
_NO_ARRAY = "tbdbg.watch({!r}) was given a {} inside a traced function, where it can show only arrays."


class JaxAdapter(
    Replays, ReadsVariables, Restorable, RunsKeras, CountsUpdates, JudgesSamples, LocatesUpdates, FrameworkAdapter
):
    """It is the agent's adapter for JAX. Its `backend` serves Flax, and Keras on JAX."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        self._agent, self._patches = agent, patches
        self._holdings, self._checks = Holdings(), Checks(agent, self)
        runner = Runner(agent, self._holdings, self._checks)
        self.backend, self.updates = JaxBackend(agent, runner.begin_evaluation), runner.updates
        entries, self._eager = Entries(agent, runner), EagerGradients(agent, runner)
        watch_jit(patches, entries.call_jitted)
        watch_gradients(agent, patches, self._eager.differentiate)
        entries.watch_loops(patches)
        AheadOfTime(agent, patches, runner)
        taps.on_unseen.append(tell := partial(agent.report_gap, "unseen gradient", _UNSEEN))
        patches.on_undo(partial(taps.on_unseen.remove, tell))
        modules = FlaxModules(agent, patches, self.backend)
        hooks = {"flax.linen": modules.watch_linen, "flax.nnx": modules.watch_nnx}
        hooks |= {name: partial(self._watch_updates, name) for name in ("optax", "equinox")}
        imports = ImportWatcher({name: partial(self._guarded, hook) for name, hook in hooks.items()})
        patches.on_undo(imports.stop)
        imports.start()

    def _guarded(self, hook: Callable[[], None]) -> None:
        with self._agent.error_boundary:
            hook()

    def _watch_updates(self, module: str) -> None:
        def apply_updates(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            apply = partial(original, *args, **kwargs)
            if not (args and private.is_eager()):
                return apply()
            return self.updates.apply_eagerly(args[0], apply, lambda new: new, skipped=args[0])

        self._patches.wrap(sys.modules[module], "apply_updates", apply_updates)

    @property
    def keras_backend(self) -> KerasBackend:
        return self.backend

    def state(self) -> Iterator[State]:
        return self._holdings.state()

    def program_step(self, optimizer: object | None) -> int | None:
        if not isinstance(optimizer, Model) or (counter := self._holdings.array(optimizer.books.counter)) is None:
            return None
        return int(counter) // optimizer.books.calls_per_update

    def update_stack(self) -> tuple[Line, ...]:
        """In a jitted function, the update is the op that computes a weight's next value."""
        call = self._holdings.call
        slots = call.program.layout.state if call else []
        results = [each.result for each in slots if each.kind == "weight" and each.result is not None]
        equations = (call.program.flow.outputs[each].source().equation for each in results if call)
        equation = next(filter(None, equations), None)
        return lines.stack_of(equation, current_stack()) if equation else ()

    def program_ended(self) -> None:
        self._checks.forgo(self._holdings.models.values())

    def sample_ended(self, updated: Collection[str]) -> None:
        if self._holdings.has_lost_weights():
            self._agent.health.update_skipped()

    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        return next((each for each in suspects if is_flawed(each.tensor.array)), None)

    def find_origin(self, suspect: Suspect) -> OriginTrace:
        return finder.find_origin(self._agent, suspect)

    def replay_pass(self, measure: Literal["loss", "gradient_norm"]) -> ReplayedPass:
        call = self._checks.call
        return (
            finder.replay_pass(self._agent, call, measure)
            if call
            else ReplayedPass("this framework's steps cannot be run again")
        )

    def keep_batch(self, most_bytes: int) -> object | None:
        call = self._checks.call
        return call and Rows(call, self._agent.moment).copy(most_bytes)

    def settings(self) -> Mapping[str, Any]:
        return settings_of(self._holdings.call, self._holdings.models.values())

    def state_before_step(self) -> Mapping[str, Value]:
        """Return nothing, since a step changes none of its arguments."""
        return {}

    def peek(self, item: Any) -> Value | str | None:
        if not issubclass(type(item), jax.Array | private.Tracer):
            return None
        try:
            return value_of_array(item)
        except ValueError as error:
            return f"{item.dtype} {list(item.shape)}, {error}"

    def runs_eagerly(self) -> bool:
        return not private.is_staging(private.innermost_sink())

    def watch(self, name: str, tensor: object) -> bool:
        if private.is_eager():
            return False
        if not is_marking():
            self._eager.has_requests = True
            if isinstance(tensor, private.Tracer):
                self._watch_transformed(name, tensor)
            return isinstance(tensor, private.Tracer)
        if not (isinstance(tensor, jax.Array) or hasattr(tensor, "__array__") or isinstance(tensor, int | float)):
            self._agent.listing.notice(f"watch {name}", _NO_ARRAY.format(name, type(tensor).__name__))
            return True
        self.backend.emit(TensorInfo(name, "watch", "watch", stack=lines.stack_here()), jax.numpy.asarray(tensor), ())
        return True

    def _watch_transformed(self, name: str, tracer: Any) -> None:
        """Under an eager `vmap` or `grad` the numbers exist, so they are reported at once."""
        if (array := private.whole_value(tracer)) is not None:
            with private.core.eval_context():
                self._agent.before_watch(name)
                if self._agent.demand.wants(name) or self._agent.demand.lists:
                    self.backend.emit(TensorInfo(name, "watch", "watch", stack=lines.stack_here()), array, ())

    def defer(self, request: Literal["breakpoint", "step"]) -> bool:
        if is_deferred := is_marking():
            taps.tap(taps.Point(request, stack=lines.stack_here()))
        self._eager.has_requests |= not private.is_eager()
        return is_deferred
