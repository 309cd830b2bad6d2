"""The operations that the agent asks of an adapter: a required core, and optional protocols.

An adapter declares a protocol by inheriting it, and must then write all of its methods. None has a default.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from ...schema.catalog import Line
from ...schema.origin import Examples
from ..demand import Demand
from ..faults.nonfinite.origins import TracedOp
from ..values import State, Value
from .evidence import Batch, FailedStep, OriginTrace, RankVote, ReplayedPass, Suspect
from .ops import ForwardPass
from .reruns import Measure, RecordedPass, TrainedPass

_Declared = TypeVar("_Declared", bound="Adapter")


class Adapter(ABC):
    """What every adapter offers, also one for a library that runs on another's framework, as Keras does."""

    @abstractmethod
    def state(self) -> Iterator[State]:
        """List the weights, buffers, gradients and optimizer state, as they are now."""

    @abstractmethod
    def watch(self, name: str, tensor: object) -> bool:
        """Report a tensor of `tbdbg.watch`, and return whether it was this adapter's."""

    @classmethod
    def among(cls: type[_Declared], adapters: Iterable["Adapter"]) -> list[_Declared]:
        """Return those of the adapters that declare this protocol."""
        return [each for each in adapters if isinstance(each, cls)]


class FrameworkAdapter(Adapter):
    """The core for a framework that computes tensors. Only such an adapter can have an update checked."""

    @abstractmethod
    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        """Return the first suspect that holds a NaN or an Inf."""

    @abstractmethod
    def find_origin(self, suspect: Suspect) -> OriginTrace:
        """Follow a non-finite suspect back through the ops of the step."""

    @abstractmethod
    def program_ended(self) -> None:
        """Check what was left for the next step to look at."""

    @abstractmethod
    def defer(self, request: Literal["breakpoint", "step"]) -> bool:
        """Return whether the request must not be made now. Traced code notes it, and makes it each time it runs."""


class FollowsSteps(Adapter):
    """For an adapter with hooks that it turns on and off, and that keep things for the length of a step."""

    @abstractmethod
    def apply(self, demand: Demand) -> None:
        """Turn the hooks on or off to match the demand. It is called on the training thread."""

    @abstractmethod
    def step_ended(self) -> None:
        """Let go of what was kept for the step. It is called again for each optimizer that follows the first."""


class HasMutableState(FrameworkAdapter):
    """For a framework in which a forward pass or the program's own code can change state in place."""

    @abstractmethod
    def snapshot_buffers(self) -> None:
        """Copy the state that a forward pass can change. It is called ahead of an update's first pass."""

    @abstractmethod
    def roll_back_buffers(self) -> None:
        """Return that state to the snapshot, because the batch is being skipped."""

    @abstractmethod
    def written_weights(self) -> Sequence[Suspect]:
        """Take the weights that the program's own code may have spoiled since this was last called."""


class FindsModels(Adapter):
    """For an adapter that can find the live models which `state` leaves out, such as a moving average's."""

    @abstractmethod
    def unlisted_state(self) -> Iterator[State]:
        """List their weights and buffers for the audit, under names that the user knows and `state` has not."""


class TracesState(Adapter):
    """For an adapter that may have seen the op which spoiled a weight or a buffer."""

    @abstractmethod
    def trace_state(self, item: State) -> TracedOp | None:
        """Return the op that made this tensor of the state non-finite, if it is this adapter's and that is known."""


class Replays(FrameworkAdapter):
    """For an adapter that can run a pass of the current step again."""

    @abstractmethod
    def replay_pass(self, measure: Measure) -> ReplayedPass:
        """Return the pass that is highest in this measure, of the update that is being checked."""

    @abstractmethod
    def latest_pass(self) -> RecordedPass | None:
        """Return the last pass of the update that is being checked. It runs nothing, so a healthy step may ask."""


class OffersExperiments(FrameworkAdapter):
    """For an adapter whose forward passes can be run again op by op. Both methods may raise `CannotRun`."""

    @abstractmethod
    def trained_pass(self) -> TrainedPass:
        """Return a pass of the update that is being checked. It is good until the agent returns."""

    @abstractmethod
    def evaluation_passes(self) -> Sequence[ForwardPass]:
        """Return the models of that pass in evaluation mode on its batch, and the program's own latest evaluation.

        Either is left out if there is none. Each run draws new masks for dropout.
        """


class ExplainsExceptions(Adapter):
    """For an adapter that still has the last step when the program dies of an error."""

    @abstractmethod
    def trace_failure(self, error: BaseException) -> OriginTrace | None:
        """Follow back the latest non-finite value, of which the error complains."""

    @abstractmethod
    def failed_step(self, error: BaseException) -> FailedStep | None:
        """Run the last step again, up to the error. Return None if it was not recorded."""


class TalksToRanks(Adapter):
    """For an adapter that can reach the other ranks of a job without a collective op."""

    @abstractmethod
    def agree(self, own: RankVote) -> RankVote | None:
        """Return the worst that any rank has to say of a spike at this update, or None unless all of them say."""

    @abstractmethod
    def exchange(self, own: bytes) -> Mapping[int, bytes]:
        """Publish this to the job, and return what some other ranks have published last. It never waits for them."""

    @abstractmethod
    def post(self, topic: str, note: bytes) -> None:
        """Replace the job's note on this topic."""

    @abstractmethod
    def posted(self, topic: str) -> bytes:
        """Return the job's note on this topic, which is empty if there is none. It never waits."""


class ReadsVariables(Adapter):
    """For showing the program's variables, and stopping on its lines."""

    @abstractmethod
    def peek(self, item: object) -> Value | str | None:
        """Read a variable of the program without running any of the program's code, not even a property.

        Return None for an object that is no tensor of this framework, and the reason for one that has no numbers.
        """

    @abstractmethod
    def runs_eagerly(self) -> bool:
        """Return whether this thread's Python code computes numbers, and is neither being traced nor replayed."""


class NamesLayers(Adapter):
    """For a framework whose layers are objects, each called in a Python frame of its own."""

    @abstractmethod
    def names_of(self, layer: object) -> tuple[str, str] | None:
        """Return the name of one of its layers, and that of the input of the layer's model, if that is known."""

    @abstractmethod
    def entry_points(self) -> Sequence[tuple[type, str]]:
        """Return the methods beneath which most of a step's Python code runs."""


class Restorable(Adapter):
    """For an adapter whose package can restore a saved stop."""

    @abstractmethod
    def settings(self) -> Mapping[str, Any]:
        """Return as JSON data, under keys of its own, what restoring needs besides `state`."""

    @abstractmethod
    def state_before_step(self) -> Mapping[str, Value]:
        """Return the earlier values of the state that this step has changed already, such as moving averages."""


class CountsUpdates(Adapter):
    """For a framework whose optimizers or trainers count their own updates."""

    @abstractmethod
    def program_step(self, optimizer: object | None) -> int | None:
        """Return that count, or None if there is none for this optimizer."""


class JudgesSamples(Adapter):
    """For an adapter that has more to tell Health once a sampled step is over."""

    @abstractmethod
    def sample_ended(self, updated: Collection[str]) -> None:
        """Report the last symptoms of a sampled step that updated these weights."""


class CompletesBatches(Adapter):
    """For a library that knows more of a batch than the framework under it does."""

    @abstractmethod
    def complete_batch(self, batch: Batch, examples: Examples | None) -> tuple[Batch, Examples | None]:
        """Add what only this adapter knows to the account of a fault, such as seeds or the examples' indices."""


class HasGlobalGenerators(Adapter):
    """For a framework that draws random numbers from global state, which `diff` compares."""

    @abstractmethod
    def generator_state(self) -> bytes:
        """Return the state of those generators, which changes with each draw."""


class LocatesUpdates(Adapter):
    """For a framework in which an update has no Python frame to take its line from."""

    @abstractmethod
    def update_stack(self) -> tuple[Line, ...]:
        """Return the lines that made the update which has just ended."""
