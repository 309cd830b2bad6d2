"""The hooks into JAX, and the agent's operations, which are answered from the call that is running or that ran last."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import jax

from ...agent import contract
from ...agent.contract import Agent, CannotRun, KerasBackend, OriginTrace, ReplayedPass, Suspect, TrainedPass
from ...agent.faults.nonfinite.origins import TracedOp
from ...agent.stacks import current_stack
from ...agent.values import State, Value
from ...schema.catalog import Line, TensorInfo
from ..common.imports import ImportWatcher
from ..common.patches import Patches
from ..common.variable_lives import audit_saves
from . import private, probe, stacks
from .audit.variables import Variables
from .experiments.watching import JaxprPass
from .origins import finder
from .origins.checks import Checks
from .origins.outputs import Output
from .origins.reruns import RecordedCall
from .restoring import settings_of
from .running.dispatch import Dispatcher
from .running.eager import EagerGradients
from .running.models import Model, Models
from .running.runner import Runner
from .running.state import StateTracker
from .tracing import taps
from .tracing.backend import JaxBackend, is_building_jaxpr
from .tracing.caches import keep_traces_apart
from .tracing.flax_modules import FlaxModules
from .tracing.gradients import Gradients
from .tracing.optax_updates import watch_optimizers
from .values import flaws_of, value_of_array

_UNSEEN = "A gradient is computed where the debugger cannot check it, such as under pmap or under a vmap outside jit."
_MOVED = "{} has moved something that the debugger needs: {}. It is left alone, so its {} are not seen."
_NO_ARRAY = "tbdbg.watch({!r}) was given a {} inside a traced function, where it can show only arrays."


class JaxAdapter(
    contract.Replays,
    contract.OffersExperiments,
    contract.ReadsVariables,
    contract.Restorable,
    contract.RunsKeras,
    contract.CountsUpdates,
    contract.JudgesSamples,
    contract.LocatesUpdates,
    contract.FindsModels,
    contract.TracesState,
):
    """The adapter for JAX, which wires the package's parts together. Its `backend` serves Flax, and Keras on JAX."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        probe.check_layout()
        self._agent = agent
        self._patches = patches
        self._models = Models()
        self._state = StateTracker(self._models)
        self._checks = Checks(agent, self)
        self._variables = Variables(agent, patches, self._state, lambda: self._checks.has_overflowed)
        runner = Runner(agent, self._models, self._state, self._checks, self._variables)
        self.backend = JaxBackend(agent, runner.begin_evaluation)
        self.updates = runner.updates
        self.evaluations = runner.evaluations
        self._eager = EagerGradients(agent, patches, runner)
        keep_traces_apart(patches)
        taps.listen(patches, agent.error_boundary, partial(agent.report_gap, "unseen gradient", _UNSEEN))
        Dispatcher(agent, patches, runner)
        self._gradients = Gradients(agent.error_boundary, patches, self._eager.differentiate)
        self._gradients.watch_others(patches, self.updates.unseen.pulled)
        self.model_calls = self._checks.outputs.calls
        modules = FlaxModules(agent, patches, self.backend, self.model_calls)
        hooks: dict[str, tuple[Callable[[Any], None], str]] = {
            "flax.linen": (modules.watch_linen, "layers"),
            "flax.nnx": (modules.watch_nnx, "layers"),
            "optax": (self._watch_optax, "updates outside jax.jit"),
            "equinox": (self._watch_equinox, "updates outside jax.jit"),
            "flax.serialization": (partial(self._watch_saving, "msgpack_serialize"), "checkpoints"),
            "orbax.checkpoint": (self._watch_orbax, "checkpoints"),
        }
        imports = ImportWatcher({name: partial(self._hook_library, name, *each) for name, each in hooks.items()})
        patches.on_undo(imports.stop)
        imports.start()

    def _hook_library(self, name: str, hook: Callable[[Any], None], unseen: str) -> None:
        """Hook a library on top of JAX. Steps are checked without it, so one that has changed is only a gap."""
        with self._agent.error_boundary:
            try:
                hook(sys.modules[name])
            except AttributeError as error:
                self._agent.report_gap(f"moved {name}", _MOVED.format(name, error, unseen))

    def _watch_optax(self, optax: Any) -> None:
        self._gradients.ignore_line_search(optax)
        watch_optimizers(optax, self._patches, self.updates.skips.call_optimizer)
        self._watch_updates(optax)

    def _watch_equinox(self, equinox: Any) -> None:
        self._watch_updates(equinox)
        self._watch_saving("tree_serialise_leaves", equinox)
        self.model_calls.watch_equinox(equinox, self._patches)

    def _watch_orbax(self, orbax: Any) -> None:
        for kind in (orbax.Checkpointer, orbax.AsyncCheckpointer):  # Its managers and Flax's save through these.
            self._watch_saving("save", kind)

    def _watch_saving(self, name: str, owner: Any) -> None:
        audit_saves(self._agent, self._patches, private.is_eager, (owner, name))

    def _watch_updates(self, library: Any) -> None:
        def apply_updates(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            apply = partial(original, *args, **kwargs)
            if not (args and private.is_eager()):
                return apply()
            return self.updates.apply_eagerly(args[0], apply, lambda new: new, skipped=args[0], is_whole=False)

        self._patches.wrap(library, "apply_updates", apply_updates)

    @property
    def keras_backend(self) -> KerasBackend:
        return self.backend

    def state(self) -> Iterator[State]:
        return self._state.state()

    def unlisted_state(self) -> Iterator[State]:
        return self._variables.unlisted_state()

    def trace_state(self, item: State) -> TracedOp | None:
        return self._checks.spoiled.get(item.name)

    def program_step(self, optimizer: object | None) -> int | None:
        if not isinstance(optimizer, Model) or (count := self._state.array(optimizer.scalars.counter)) is None:
            return None
        return int(count) // optimizer.scalars.calls_per_update

    def update_stack(self) -> tuple[Line, ...]:
        """Return the lines of the op that computes a weight's next value, which stands for the update."""
        if (call := self._state.call) is None:
            return ()
        results = [each.result for each in call.function.roles.state if each.kind == "weight"]
        equations = (call.function.flow.outputs[each].source().equation for each in results if each is not None)
        equation = next(filter(None, equations), None)
        return stacks.stack_of(equation, current_stack()) if equation else ()

    def program_ended(self) -> None:
        self._checks.report_unused(self._models)
        self._variables.program_ended()

    def sample_ended(self, updated: Collection[str]) -> None:
        if self._state.has_lost_weights():
            self._agent.health.update_skipped()

    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        return next((each for each in suspects if flaws_of(each.tensor.array)), None)

    def find_origin(self, suspect: Suspect) -> OriginTrace:
        if isinstance(suspect.tensor, Output):
            return suspect.tensor.origin(self._agent, suspect)
        return finder.find_origin(self._agent, suspect)

    def replay_pass(self, measure: contract.Measure) -> ReplayedPass:
        if (checked := self._checks.current) is None:
            return ReplayedPass("this framework's steps cannot be run again")
        return finder.replay_pass(self._agent, checked)

    def latest_pass(self) -> RecordedCall | None:
        checked = self._checks.current
        return checked and RecordedCall(checked.call, self._agent.moment, max(0, checked.call.function.passes - 1))

    def trained_pass(self) -> TrainedPass:
        recorded = self._first_pass()
        is_keras = recorded.call.function.roles.arguments.is_frameworks
        return TrainedPass(JaxprPass(recorded), recorded.rows(recorded.size), is_axis_sure=is_keras)

    def evaluation_passes(self) -> Sequence[JaxprPass]:
        if not (found := list(self.evaluations.passes(self._first_pass()))):
            raise CannotRun("no jitted function has evaluated this model between steps yet")
        return found

    def _first_pass(self) -> RecordedCall:
        if not ((checked := self._checks.current) and checked.call.function.passes):
            raise CannotRun("its gradients were computed in an earlier call")
        return RecordedCall(checked.call, self._agent.moment, 0)

    def settings(self) -> Mapping[str, Any]:
        return settings_of(self._state.call, self._models)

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
        if not is_building_jaxpr():
            self._eager.note_request()
            if isinstance(tensor, private.Tracer):
                self._watch_transformed(name, tensor)
            return isinstance(tensor, private.Tracer)
        if not (isinstance(tensor, jax.Array) or hasattr(tensor, "__array__") or isinstance(tensor, int | float)):
            self._agent.listing.notice(f"watch {name}", _NO_ARRAY.format(name, type(tensor).__name__))
            return True
        self.backend.emit(TensorInfo(name, "watch", "watch", stack=stacks.stack_here()), jax.numpy.asarray(tensor), ())
        return True

    def _watch_transformed(self, name: str, tracer: Any) -> None:
        """Report a tensor of an eager `vmap` or `grad` at once, since its numbers exist."""
        if (array := private.whole_value(tracer)) is not None:
            with private.eval_context():
                self._agent.before_watch(name)
                if self._agent.demand.wants(name) or self._agent.demand.lists:
                    self.backend.emit(TensorInfo(name, "watch", "watch", stack=stacks.stack_here()), array, ())

    def defer(self, request: Literal["breakpoint", "step"]) -> bool:
        if is_deferred := is_building_jaxpr():
            taps.add_tap(taps.TapSpec(request, stack=stacks.stack_here()))
        if not private.is_eager():
            self._eager.note_request()
        return is_deferred
