"""The agent's adapter for PyTorch, which builds the other parts and answers the agent from them."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import torch

from ...agent import contract
from ...agent.console import warn
from ...agent.contract import Agent, LayerInfo, ModelCall, OriginTrace, RankVote, Suspect
from ...agent.demand import Demand
from ...agent.faults.nonfinite.origins import TracedOp
from ...agent.stacks import current_stack
from ...agent.values import State, Value
from ...schema.catalog import Line
from ...schema.moment import Moment
from ..common.layers import call_layer, watch_info
from ..common.patches import Patches
from . import private, private_names
from .accelerators import default_generators
from .checks.store import JobStore
from .checks.taken import TakenGradients
from .checks.update import UpdateCheck, first_nonfinite
from .checks.weights import Weights
from .compiler import Compiler
from .examples.finder import ExampleFinder
from .experiments.passes import Experiments
from .foreign import ForeignCode
from .health import HealthRules
from .hooks.attention import Attention
from .hooks.backward import BackwardHooks
from .hooks.by_hand import HandUpdates
from .hooks.compiled import CompiledHooks
from .hooks.data_parallel import Replicas
from .hooks.deepspeed import DeepSpeedHooks
from .hooks.gaps import Gaps
from .hooks.live_models import LiveModels
from .hooks.loaders import LoaderHooks
from .hooks.loads import LoadHooks
from .hooks.modules import ModuleHooks
from .hooks.optimizers import OptimizerHooks
from .hooks.schedulers import hook_schedulers
from .hooks.suspensions import Suspensions
from .hooks.workarounds import hook_pipeline_messages, install_workarounds
from .mode import Mode
from .models import Models
from .origins.finder import OriginFinder
from .origins.labels import Labels
from .origins.provenance import Provenance
from .origins.tracer import Tracer
from .recording.batches import LoadedBatches
from .recording.recorder import Recorder
from .recording.recording import Recording
from .replay.replayer import Replayer
from .restoring.settings import KEY, settings_of
from .switches import Switches
from .taps import Taps
from .trainers import optimizer_step, trainer_step
from .values import is_readable, overwrite, peek


class TorchAdapter(
    contract.Replays,
    contract.OffersExperiments,
    contract.ReadsVariables,
    contract.Restorable,
    contract.RunsKeras,
    contract.FollowsSteps,
    contract.HasMutableState,
    contract.ExplainsExceptions,
    contract.TalksToRanks,
    contract.NamesLayers,
    contract.CountsUpdates,
    contract.HasGlobalGenerators,
    contract.FindsModels,
    contract.TracesState,
):
    """The adapter, which also serves as the `Layers` of PyTorch's modules and the `KerasBackend` of Keras on torch."""

    first_nonfinite = staticmethod(first_nonfinite)
    peek = staticmethod(peek)

    def __init__(self, agent: Agent, patches: Patches) -> None:
        private_names.check()
        self._agent = agent
        nesting = self.nesting = contract.Nesting()
        mode = self._mode = Mode(threading.get_ident(), agent.setup.traces_ops, self._announce_tracing)
        models = self._models = Models(agent, mode)
        compiler = self._compiler = Compiler(agent, patches)
        provenance = Provenance(lambda *storage: self._weights.source(*storage), Labels(models))
        tracer = self._tracer = Tracer(agent, mode, nesting, provenance, guard=None)
        self._weights: Weights = Weights(models, tracer)
        recording = Recording(provenance.outlived)
        batches = self._batches = LoadedBatches(agent.error_boundary)
        health = HealthRules(agent, models)
        taps = self._taps = Taps(agent, self, mode, models, tracer, health)

        foreign, taken = ForeignCode(agent, models), TakenGradients(agent, models)
        store = self._store = JobStore()

        replayer = Replayer(agent, mode, nesting, models, foreign, tracer, compiler, taps.report_loss)
        examples = self._examples = ExampleFinder(agent, recording, batches, replayer, models.weight_names)
        finder = self._finder = OriginFinder(
            agent, mode, models, foreign, tracer, recording, batches, replayer, examples
        )
        check = self._check = UpdateCheck(
            agent, self, mode, models, foreign, store, taken, tracer, recording, compiler, self._weights, finder
        )
        by_hand = self._by_hand = HandUpdates(agent, mode, models, check)
        recorder = self._recorder = Recorder(agent, mode, recording, check, tracer, health, by_hand, batches)
        switches = self._switches = Switches(agent, mode, nesting, models, recorder, tracer, compiler, check, batches)

        self._experiments = Experiments(agent, recorder, replayer, examples)

        gaps = self._gaps = Gaps(agent, patches, tracer, self._is_inside_call)
        self._suspensions = Suspensions(agent, patches, tracer)
        attention, replicas = Attention(agent, self, mode, compiler), Replicas(agent, self, mode, models, tracer)
        optimizers = OptimizerHooks(agent, mode, switches, models, recorder, check, taps, health, gaps, by_hand)
        by_hand.check_gradients = optimizers.check_without_optimizer
        modules = ModuleHooks(agent, self, mode, models, recorder, tracer, check, taps, attention, replicas)
        backward = BackwardHooks(
            agent, nesting, mode, switches, models, recorder, tracer, check, taps, optimizers, health, gaps, taken
        )
        compiled = CompiledHooks(agent, mode, switches, nesting, recorder, tracer, compiler, modules, optimizers)
        loaders = LoaderHooks(agent, mode, switches, recorder, tracer, batches)
        deepspeed = DeepSpeedHooks(agent, models, foreign, taken, backward, optimizers)
        live = self._live = LiveModels(agent, mode, models, recorder, self._is_inside_call)
        self._optimizers = optimizers
        self._modules = modules
        self._sampled_pass: Moment | None = None

        # The parts answer these calls of `Layers` and `KerasBackend` themselves.
        self.is_tensor = is_readable
        self.is_untouchable = private.is_transformed
        self.records_gradients = torch.is_grad_enabled
        self.is_tapping = taps.is_tapping
        self.emit = taps.emit
        self.emit_derived = taps.emit_derived
        self.layer_changed = attention.layer_changed
        self.name_call = replicas.name_call
        self.announce = agent.listing.announce
        self.name_weight = models.name_weight
        self.add_buffers = models.buffers.add_source
        self.overwrite = overwrite
        self.loss_scaled = backward.loss_scaled
        self.apply_gradients = optimizers.apply_for_keras

        for hooks in (compiled, optimizers, replicas, modules, loaders, backward, deepspeed, live, LoadHooks(agent)):
            hooks.install(patches)
        hook_pipeline_messages(agent, patches, mode, recorder, provenance)
        hook_schedulers(agent, patches, mode)
        install_workarounds(patches)
        if torch.distributed.is_available():
            private.hook(patches, torch.distributed, "init_process_group", self._process_group_made)
        patches.on_undo(switches.set)
        switches.set()

    def _announce_tracing(self, reason: str) -> None:
        text = f"Run until NaN traces every op from now on, which is slower, because {reason}."
        self._agent.listing.notice("tracing", text)
        warn(text)

    def _is_inside_call(self) -> bool:
        is_in_forward = self.nesting.depth or self._compiler.running or self._recorder.running
        return bool(is_in_forward or self._mode.replay or private.in_backward())

    def apply(self, demand: Demand) -> None:
        self._switches.set(demand)

    def model_called(self, call: ModelCall) -> None:
        agent, mode = self._agent, self._mode
        if mode.replay:
            return
        if agent.job:
            self._tracer.provenance.expect_received(False)
        if private.process_group() is not None:
            self._join_job()
        if mode.is_updating:
            self._optimizers.leave_update()
        if self._by_hand.version is not None:
            self._by_hand.model_called()
        if call.records_gradients and call.has_weights and not (mode.is_idle and agent.demand.is_quiet):
            self._switches.claim_thread()
        elif mode.thread != threading.get_ident() and mode.is_checking and not agent.has_optimizer:
            self._switches.claim_idle_thread()
        if self._check.outputs.is_busy and mode.thread == threading.get_ident():
            self._check.outputs.before_call(call)
        agent.model_called(call)
        moment = agent.moment
        if moment.batch is None:
            mode.training_pass_began()
        if mode.is_idle:
            return
        if self._compiler.exists:
            self._switches.set_compilation()
        if mode.is_recording and mode.thread == threading.get_ident():
            self._check.model_called(call, moment)
            # The agent asks for a snapshot only while it may have to skip an update.
            if not (mode.is_checking or self._models.buffers.is_of_this_step or moment.batch is not None):
                self.snapshot_buffers()
        if moment.batch is not None:
            self._tracer.trim()
            self._taps.dataflow.clear()
            if call.in_training_mode and not call.records_gradients:
                self._experiments.evaluated_in_training_mode(call)

    def _process_group_made(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Count this rank as debugged at once, since it may be long before it calls a model."""
        result = original(*args, **kwargs)
        with self._agent.error_boundary:
            if private.process_group() is not None:
                self._store.join()
        return result

    def _join_job(self) -> None:
        self._store.join()
        if self._suspensions.has_pipeline:
            self._check.pipeline_seen()
        if self._agent.job:
            return
        job = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        timeout = "after init_process_group's timeout (by default 10 minutes with NCCL, else 30)"
        self._agent.joined_job(contract.Job(job if job.strip(":") else self._store.shared_id(), rank, size), timeout)
        self._check.tell_ranks(self._agent.demand)

    def step_ended(self) -> None:
        mode, demand = self._mode, self._agent.demand
        if demand.samples_health and self._agent.moment != self._sampled_pass:  # A pass may have many optimizers.
            self._sampled_pass = self._agent.moment
            for item in self._models.state():
                if item.kind == "weight_gradient":
                    self._agent.health.computed(item.name.removesuffix(".grad"), item.read())
        mode.step_ended()
        if mode.is_idle:
            return
        if self._compiler.exists:
            self._switches.set_compilation()
        if not demand.is_steady:
            self._taps.dataflow.clear()
        if self._batches.batches:
            self._batches.step_ended()
        self._tracer.end_step()

    def program_ended(self) -> None:
        with self._recorder.paused:
            self._gaps.look()
            self._check.program_ended()

    def state(self) -> Iterator[State]:
        return self._models.state()

    def unlisted_state(self) -> Iterator[State]:
        return self._live.unlisted_state()

    def trace_state(self, item: State) -> TracedOp | None:
        return self._weights.trace(item)

    def program_step(self, optimizer: object | None) -> int | None:
        count = trainer_step()
        return optimizer_step(optimizer) if count is None and isinstance(optimizer, torch.optim.Optimizer) else count

    def snapshot_buffers(self) -> None:
        self._models.buffers.snapshot()

    def roll_back_buffers(self) -> None:
        self._tracer.provenance.forget(self._models.buffers.roll_back())

    def written_weights(self) -> Sequence[Suspect]:
        return self._weights.take_written() if self._tracer.provenance.latest_order or self._tracer.pending.ops else ()

    @contextmanager
    def _at_fault(self) -> Iterator[None]:
        with self._recorder.paused:
            self._optimizers.list_all()
            yield

    def find_origin(self, suspect: Suspect) -> OriginTrace:
        with self._at_fault():
            return self._check.find_origin(suspect)

    def trace_failure(self, error: BaseException) -> OriginTrace | None:
        with self._at_fault():
            return self._finder.trace_failure()

    def failed_step(self, error: BaseException) -> contract.FailedStep | None:
        with self._at_fault():
            return self._finder.failed_step(error)

    def replay_pass(self, measure: contract.Measure) -> contract.ReplayedPass:
        with self._at_fault():
            return self._examples.spiking_pass(measure, len(self._check.losses) or 1)

    def latest_pass(self) -> contract.RecordedPass | None:
        return self._examples.latest_pass()

    def trained_pass(self) -> contract.TrainedPass:
        return self._experiments.trained_pass()

    def evaluation_passes(self) -> Sequence[contract.ForwardPass]:
        return self._experiments.evaluation_passes()

    def agree(self, own: RankVote) -> RankVote | None:
        return self._check.spike_ranks.agree(self._optimizers.count, own)

    def exchange(self, own: bytes) -> Mapping[int, bytes]:
        # Shards and a pipeline's stages are no replicas, even if they have the same names and began alike.
        return {} if self._models.is_sharded or self._check.has_stages else self._store.exchange(own)

    def post(self, topic: str, note: bytes) -> None:
        self._store.post(topic, note)

    def posted(self, topic: str) -> bytes:
        return self._store.posted(topic)

    def state_before_step(self) -> Mapping[str, Value]:
        return self._models.state_before_step()

    def settings(self) -> Mapping[str, Any]:
        with self._recorder.paused, private.unobserved():
            found = settings_of(self._models, self._examples.settings_at(self._agent.moment))
        return {KEY: msgspec.to_builtins(found)}

    def names_of(self, layer: object) -> tuple[str, str] | None:
        info = self._models.layers.get(layer)
        return (info.name, info.input_name) if info else None

    def generator_state(self) -> bytes:
        with private.unobserved():
            return b"".join(each.get_state().numpy().tobytes() for each in default_generators())

    def runs_eagerly(self) -> bool:
        return not (self._mode.replay or private.is_traced())

    def entry_points(self) -> Sequence[tuple[type, str]]:
        optimizers = [(type(each), name) for each in self._optimizers.all() for name in ("step", "zero_grad")]
        return [(torch.nn.Module, "__call__"), (private.LoaderIterator, "__next__"), *optimizers]

    def watch(self, name: str, tensor: object) -> bool:
        is_own = isinstance(tensor, torch.Tensor)
        if is_own and not private.is_transformed() and is_readable(tensor) and not private.in_backward():
            with self._recorder.paused:
                if not self._mode.replay:
                    self._agent.before_watch(name)
                self.emit(watch_info(self._agent, name, current_stack), tensor, ())
                self._switches.set()
        return is_own or self.defer("watch")

    def defer(self, request: str) -> bool:
        # A replay runs the user's code again, and must not make its requests again. A suspension cannot pause.
        return self._mode.replay is not None or bool(private.suspensions)

    @property
    def keras_backend(self) -> contract.KerasBackend:
        return self

    def stack(self) -> tuple[Line, ...]:
        return current_stack() if self._agent.demand.lists and not self._mode.replay else ()

    def device_of(self, weight: Any) -> str:
        return str(weight.device)

    def call_keras_layer(self, layer: Any, info: LayerInfo, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._recorder.paused:
            recorded = partial(self._modules.record, layer, info, run)
            in_training_mode = not info.takes_training or kwargs.get("training") not in (None, False)
            return call_layer(self._agent, self, info, recorded, args, kwargs, in_training_mode)

    def call_keras_loss(self, loss: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._recorder.paused:
            if self._recorder.is_at_top:
                return self._recorder.record("the loss", "python", loss, run, args, kwargs)
            return run(*args, **kwargs)
