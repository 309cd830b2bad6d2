"""This hooks PyTorch's classes, never the user's objects, so that models still pickle and copy."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import msgspec
import torch
from msgspec import structs

from ...agent.contract import (
    Agent,
    CountsUpdates,
    Derive,
    ExplainsExceptions,
    FailedStep,
    FollowsSteps,
    FrameworkAdapter,
    HasGlobalGenerators,
    HasMutableState,
    Job,
    KerasBackend,
    LayerInfo,
    ModelCall,
    NamesLayers,
    OptimizerCall,
    OriginTrace,
    RankVote,
    ReadsVariables,
    ReplayedPass,
    Replays,
    Restorable,
    RunsKeras,
    Suspect,
    TalksToRanks,
)
from ...agent.demand import Demand
from ...agent.stacks import current_stack
from ...agent.values import State, Value
from ...schema.catalog import Line, TensorInfo
from ...tensors.dtypes import Array
from ..common.layers import call_layer, report_derived, watch_info
from ..common.patches import Patches
from . import private
from .accommodations import accommodate
from .backward import BackwardPasses
from .blind_spots import BlindSpots
from .calls import Calls
from .origins.checks import first_nonfinite
from .parts import Parts
from .replay.ranks import exchange, shared_id
from .replicas import Replicas
from .restoring.settings import KEY, settings_of
from .tensors import is_plain_tensor
from .trainers import optimizer_step, trainer_step
from .updates import Updates
from .values import TorchValue, overwrite, peek


class TorchAdapter(
    Replays,
    ReadsVariables,
    Restorable,
    RunsKeras,
    FollowsSteps,
    HasMutableState,
    ExplainsExceptions,
    TalksToRanks,
    NamesLayers,
    CountsUpdates,
    HasGlobalGenerators,
    FrameworkAdapter,
):
    """It is the agent's adapter for PyTorch, and the `KerasBackend` of Keras on torch."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        parts = self._parts = Parts(agent, self, patches, lambda *call: self._calls.call_compiled(*call))
        self.nesting, self.tracer = parts.nesting, parts.tracer
        self._agent, self._models, self._finder = agent, parts.models, parts.finder
        self._updates = Updates(parts, patches)
        self._replicas = Replicas(parts, self, patches)
        self._calls: Calls = Calls(parts, self, self._updates, self._replicas, patches)
        self._backward = BackwardPasses(parts, self, self._updates, patches)
        self._blind_spots = BlindSpots(parts, patches)
        accommodate(patches)
        patches.on_undo(parts.sync)
        parts.sync()

    def apply(self, demand: Demand) -> None:
        self._parts.apply(demand)

    @property
    def keras_backend(self) -> KerasBackend:
        return self

    def state(self) -> Iterator[State]:
        return self._models.state()

    def program_step(self, optimizer: object | None) -> int | None:
        count = trainer_step()
        return optimizer_step(optimizer) if count is None and isinstance(optimizer, torch.optim.Optimizer) else count

    def step_ended(self) -> None:
        parts, demand = self._parts, self._agent.demand
        if demand.samples_health:
            for item in self._models.state():
                if item.kind == "weight_gradient":
                    self._agent.health.computed(item.name.removesuffix(".grad"), item.read())
        self._models.has_gradients = parts.has_run_model = False
        if parts.is_dormant:
            return
        self._finder.late_start = ""
        if parts.compiler.exists:
            parts.compiler.allow(not parts.needs_eager(demand))
        if not demand.is_steady:
            parts.tensors.dataflow.clear()
        parts.loaders.step_ended()
        self.tracer.end_step()

    def snapshot_buffers(self) -> None:
        self._models.buffers.checkpoint()

    def roll_back_buffers(self) -> None:
        self.tracer.provenance.forget(self._models.buffers.restore())

    def written_weights(self) -> Sequence[Suspect]:
        return self._parts.weights.written()

    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        return first_nonfinite(suspects)

    def find_origin(self, suspect: Suspect) -> OriginTrace:
        with self._parts.recorder:
            self._updates.list_optimizers()
            return self._parts.weights.trace(suspect) if suspect.kind == "weight" else self._finder.find_origin(suspect)

    def trace_failure(self, error: BaseException) -> OriginTrace | None:
        with self._parts.recorder:
            self._updates.list_optimizers()
            return self._finder.trace_failure()

    def failed_step(self, error: BaseException) -> FailedStep | None:
        with self._parts.recorder:
            self._updates.list_optimizers()
            return self._finder.failed_step(error)

    def replay_pass(self, measure: Literal["loss", "gradient_norm"]) -> ReplayedPass:
        checks = self._parts.checks
        with self._parts.recorder:
            self._updates.list_optimizers()
            return self._parts.trials.replay_pass(measure, len(checks.losses) or 1, checks.readings.is_loss_scaled)

    def keep_batch(self, most_bytes: int) -> object | None:
        return self._parts.trials.keep_batch(most_bytes)

    def agree(self, own: RankVote) -> RankVote | None:
        return self._parts.checks.spike_ranks.agree(self._updates.count, own)

    def exchange(self, own: bytes) -> Mapping[int, bytes]:
        """Shards and a pipeline's stages are no replicas, even if they have the same names and began alike."""
        return {} if self._models.is_sharded or self._blind_spots.has_pipeline else exchange(own)

    def state_before_step(self) -> Mapping[str, Value]:
        return self._models.state_before_step()

    def settings(self) -> Mapping[str, Any]:
        with self._parts.recorder, private.unobserved():
            found = settings_of(self._models, self._finder.witness.settings_at(self._agent.moment))
        return {KEY: msgspec.to_builtins(found)}

    def names_of(self, layer: object) -> tuple[str, str] | None:
        info = self._models.layers.get(layer)
        return (info.name, info.input_name) if info else None

    def generator_state(self) -> bytes:
        with private.unobserved():
            return b"".join(each.get_state().numpy().tobytes() for each in private.default_generators())

    def program_ended(self) -> None:
        with self._parts.recorder:
            self._parts.gaps.look()
            self._parts.checks.program_ended()

    def peek(self, item: object) -> Value | str | None:
        return peek(item)

    def runs_eagerly(self) -> bool:
        return not (self._finder.replay or private.is_traced())

    def entry_points(self) -> Sequence[tuple[type, str]]:
        optimizers = [(type(each), name) for each in self._updates.optimizers() for name in ("step", "zero_grad")]
        return [(torch.nn.Module, "__call__"), (private.LoaderIterator, "__next__"), *optimizers]

    def watch(self, name: str, tensor: object) -> bool:
        is_own = isinstance(tensor, torch.Tensor)
        if is_own and not self.is_untouchable() and is_plain_tensor(tensor) and not private.in_backward():
            with self._parts.recorder:
                if not self._finder.replay:
                    self._agent.before_watch(name)
                self.emit(watch_info(self._agent, name, current_stack), tensor, ())
                self._parts.sync()
        return is_own or self.defer("watch")

    def defer(self, request: str) -> bool:
        """A replay runs the user's code again, and must not make its requests again. A blind spot cannot pause."""
        return self._finder.replay is not None or bool(private.blind)

    def is_tensor(self, item: object) -> bool:
        return is_plain_tensor(item)

    def is_untouchable(self) -> bool:
        return private.is_transformed()

    def is_tapping(self) -> bool:
        return self._parts.is_tapping()

    def stack(self) -> tuple[Line, ...]:
        return current_stack() if self._agent.demand.lists and not self._finder.replay else ()

    def layer_changed(self) -> None:
        self._calls.attention.layer_changed()

    def name_call(self, layer: str) -> str:
        replay = self._finder.replay
        return replay.names.name(layer) if replay else self._replicas.name_call(layer)

    def records_gradients(self) -> bool:
        return bool(torch.is_grad_enabled())

    def call_keras_layer(self, layer: Any, info: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._parts.recorder:
            return call_layer(self._agent, self, info, partial(self._calls.record, layer, info, run), args, kwargs)

    def call_keras_loss(self, loss: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with (recorder := self._parts.recorder):
            return (
                recorder.call("the loss", "call", loss, run, args, kwargs)
                if recorder.is_at_top
                else run(*args, **kwargs)
            )

    def model_called(self, call: ModelCall) -> None:
        agent, parts, calls = self._agent, self._parts, self._calls
        if self._finder.replay or calls.reported == call.model:
            calls.reported = None
            return
        if agent.job is None and private.has_process_group():
            self._join()
        if parts.recorder.is_updating:  # The update has raised, or its closure runs.
            self._updates.leave()
        if not (parts.is_dormant and agent.demand.is_quiet) and call.records_gradients and call.has_weights:
            parts.claim()
        self.tracer.provenance.expects_received = False
        agent.model_called(call)
        moment = agent.moment
        parts.has_run_model |= moment.batch is None
        if parts.is_dormant:
            return
        if parts.compiler.exists:
            parts.compiler.allow(not parts.needs_eager(agent.demand))
        if parts.recorder.is_armed and parts.recorder.owner == threading.get_ident():
            parts.checks.model_called(moment)
            # The agent asks for a checkpoint only while it may have to skip an update.
            if not (parts.is_checking or self._models.buffers.is_of_this_step or moment.batch is not None):
                self.snapshot_buffers()
        if moment.batch is not None:
            self.tracer.trim()
            parts.tensors.dataflow.clear()

    def _join(self) -> None:
        job = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        timeout = "after init_process_group's timeout (by default 10 minutes with NCCL, else 30)"
        self._agent.joined_job(Job(job if job.strip(":") else shared_id(), rank, size), timeout)
        self._parts.checks.ranks.set_armed(self._parts.is_checking)
        self._parts.checks.spike_ranks.set_armed(self._agent.demand.until_spike)

    def emit(self, info: TensorInfo, tensor: Any, arguments: Sequence[Any]) -> Any:
        if (replay := self._finder.replay) is None:
            tensor = self._parts.tensors.emit(info, tensor, arguments, can_replay=not self.tracer.is_tracing)
            if self._agent.demand.samples_health:
                self._parts.health.tensor_named(info, tensor)
            return tensor
        self._parts.tensors.describe(info, tensor)
        replay.show(info.name, tensor, is_of_batch=info.kind in ("loss", "labels") or replay.was_given(tensor))
        if tensor.grad_fn is not None and info.kind != "loss":
            of_gradient = structs.replace(info, name=f"{info.name}.grad", kind="gradient", inputs=())
            tensor.register_hook(partial(self._show_gradient, of_gradient))
        return tensor

    def emit_derived(self, info: TensorInfo, tensors: Mapping[str, Any], derive: Derive) -> None:
        replay = self._finder.replay
        if replay or info.kind == "attention" or self._agent.demand.wants_derived(info.name):
            value = derive({name: TorchValue(each) for name, each in tensors.items()})
            replay.show_derived(info.name, value) if replay else report_derived(self._agent, info, value)

    def _show_gradient(self, info: TensorInfo, gradient: Any) -> None:
        if (replay := self._finder.replay) and is_plain_tensor(gradient) and not private.is_transformed():
            self._parts.tensors.describe(info, gradient)
            replay.show(info.name, gradient, is_of_batch=False)

    def add_buffers(self, source: Callable[[], Iterable[Any]]) -> None:
        self._models.buffers.add_source(source)

    def name_weight(self, weight: Any, name: str) -> None:
        self._models.name_weight(weight, name)

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        self._agent.listing.announce(infos)

    def device_of(self, weight: Any) -> str:
        return str(weight.device)

    def overwrite(self, weight: Any, array: Array) -> None:
        overwrite(weight, array)

    def loss_scaled(self, loss: Any, scaled: Any) -> None:
        self._backward.loss_scaled(loss, scaled)

    def apply_gradients(self, call: OptimizerCall) -> Any:
        return self._updates.apply_for_keras(call)
