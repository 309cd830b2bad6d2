"""The contract between the agent and the adapter of a framework.

An adapter reports events to `Agent` (agent.py), and offers operations (adapter.py): a small required core, and the
optional protocols that it declares by inheriting them. What passes between the two is in evidence.py, the way to run
a pass again in reruns.py and ops.py, and what the shared code for layers needs of a framework in layers.py.
An adapter decides nothing: what a step is, when to stop and what follows from a fault are the agent's to say.

**Order.** A step reports `model_called`, its tensors, `backward_began`, `faults.loss_computed`, `backward_ended`, then
`update_began`, `gradients_ready`, `faults.check` and `update_ended`. Everything up to `backward_ended` may repeat.
Compiled code may report a whole step around one call, and check it after the update, with a `Rollback`.

**State.** The agent addresses state by name and never holds on to it between calls. An adapter for a framework
without mutable objects can so answer from the arguments of the call in progress, and hand on edits and rollbacks
as that call's results. Raw tensors inside a `Suspect` are opaque to the agent, so an adapter is free to find an
origin by tracing ops as they run, or by replaying the step.

**Threads.** Events come from the program's threads, and any of them may block for as long as the program is
paused. Operations are called only from within an event, on its thread. `Agent.demand` may be replaced at any
time from another thread: read it once for each decision.

**Errors.** An adapter does its own work inside `with agent.error_boundary`, and runs the user's code outside it. An
error there detaches. Work that the checking can do without goes inside `agent.attempt`, `agent.tracing` or
`health.measuring`, where an error costs only that work.

**Imports.** Besides this package, an adapter may import the agent's plain data and functions, and none of the parts
that own its state. import-linter holds the list.
"""

# Every name here is imported for the adapters to use.
# mypy: implicit-reexport
# ruff: noqa: F401

from .adapter import (
    Adapter,
    CompletesBatches,
    CountsUpdates,
    ExplainsExceptions,
    FindsModels,
    FollowsSteps,
    FrameworkAdapter,
    HasGlobalGenerators,
    HasMutableState,
    JudgesSamples,
    LocatesUpdates,
    NamesLayers,
    OffersExperiments,
    ReadsVariables,
    Replays,
    Restorable,
    TalksToRanks,
    TracesState,
)
from .agent import Agent
from .evidence import (
    BadOutput,
    Batch,
    FailedStep,
    Job,
    Load,
    MarkedLines,
    ModelCall,
    OriginTrace,
    Placement,
    RankVote,
    ReplayedPass,
    Rollback,
    Suspect,
    Update,
    Write,
)
from .layers import Derive, Gradient, KerasBackend, LayerInfo, Layers, Nesting, OptimizerCall, RunsKeras
from .ops import CannotRun, ForwardPass, Op, Operand, OpWatcher
from .reruns import Measure, Outcome, RecordedPass, RowSources, TrainedPass
