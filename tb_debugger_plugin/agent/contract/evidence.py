"""The plain data that an adapter hands to the agent."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from ...schema.catalog import Line
from ...schema.moment import Moment
from ...schema.origin import Examples
from ...tensors.dtypes import Array
from ..faults.nonfinite.origins import TracedOp
from ..values import Value
from .reruns import RecordedPass

# Takes an edited copy of a tensor, makes the program go on with it, and returns the value to show from then on.
# Where an edit could not take effect, the reason stands in its place.
Write: TypeAlias = Callable[[Array], Value] | str

# The lines that have a breakpoint, each as its file, its number and the first line of its statement.
MarkedLines: TypeAlias = frozenset[tuple[str, int, int]]

# What one rank has found at an update. A bad loss says more than bad gradients, which all ranks share.
RankVote: TypeAlias = Literal["clean", "gradient", "loss"]


class ModelCall(NamedTuple):
    """A call of a model from outside any other model."""

    model: str
    records_gradients: bool
    in_training_mode: bool = True  # A framework without such a mode leaves this true.
    has_weights: bool = True  # A batch may call a part without any, such as an activation, many times.


@dataclass(frozen=True)
class Job:
    """The distributed job of which this process is one rank."""

    id: str
    rank: int
    size: int


class Suspect(NamedTuple):
    """A tensor that must be finite."""

    kind: Literal["loss", "gradient", "weight", "value"]  # A `value` is any other that the program looks at.
    name: str
    tensor: Any  # Only the adapter looks inside it.
    is_unused: bool = False  # No update has taken it up, so it is a mere finding.


class Load(NamedTuple):
    """A load of a checkpoint. Each of the model's keys has what tells its tensor from others, whatever its name."""

    matched: Mapping[str, Hashable]
    missing: Mapping[str, Hashable]
    unused: Sequence[str] | None  # The checkpoint's other keys, if they are known.
    line: Line | None  # It is None unless the load is lenient, and the user's own code has made it.


class BadOutput(NamedTuple):
    """A model's output that holds a NaN or +Inf. -Inf is a mask."""

    model: str
    tensor: Any  # It comes back to `find_origin`, as a suspect of the kind `value`.
    stack: tuple[Line, ...]  # The model was called from here.
    # The program was seen to decide something by it, as with `argmax`. Else it may yet clean it, or be a dummy pass.
    is_used: bool = False
    moment: Moment | None = None  # It is given if the call's batch is over.


class Rollback(Protocol):
    """A way to take back an update that compiled code applied before it could be checked."""

    def take_back(self) -> None:
        """Return the state to what it was before the call, so that a stop shows clean weights."""

    def finish(self, keep_update: bool) -> None:
        """Apply the update again, or drop it for good. Counters and seeds move on either way."""


# Where a weight stands with the optimizers. One has it if it is `held`, or `paused` at a rate of 0. None has it if it
# is `left_out`, `unregistered` in its model, or has `replaced` one that they have. One that is `aside` is not judged,
# such as a weight whose master copy they have.
Placement: TypeAlias = Literal["held", "paused", "left_out", "unregistered", "replaced", "aside"]


class Update(NamedTuple):
    """The evidence on one update. Before it is applied there are no `weights` to look at."""

    gradients: Sequence[Suspect] = ()
    weights: Sequence[Suspect] = ()
    # Reads the scale of a loss scaler, which judges the gradients and skips an overflow by itself.
    scale: Callable[[], float] | None = None
    rollback: Rollback | None = None
    is_finite: bool = False  # The adapter's one sum has shown the losses and gradients to be so, and none are listed.
    # The adapter gives these three where it has read them anyway.
    loss: float | None = None  # The sum of the step's losses, which is what the gradients are of.
    norm: float | None = None  # Of all the gradients together, unscaled and ahead of any clipping by norm.
    learning_rate: float | None = None
    # Says why the update must be left to run whatever it holds, or gives "". It is asked only at a fault that could
    # be skipped, at most once and ahead of any replay, so it may wait for the other ranks.
    why_no_skip: Callable[[], str] | None = None


class Batch(NamedTuple):
    """All that one pass was given, which is enough to run it again."""

    # The model's arguments go by the tab's names, such as `input` and `input.mask`. What the loss was given besides
    # is `labels`, `labels.1` and so on. The batch as a data loader gave it is `loaded.0` or `loaded.key`.
    tensors: Mapping[str, Value]
    moment: Moment
    # The state of the random generators as the pass began, under names that only the framework's `restore` reads.
    generators: Mapping[str, Array] = {}


class OriginTrace(NamedTuple):
    """How a suspect came to be non-finite."""

    end: TracedOp  # The op that made it, from which the chain leads back.
    caveat: str = ""  # Why the chain may not lead to the true origin.
    # The step's tensors as a replay computed them again. They are shown at the stop if the step did not keep them.
    tensors: Sequence[tuple[str, Value, Moment]] = ()
    remark: str = ""  # A sentence to follow the cause.
    batch: Batch | None = None  # Of the pass that went wrong.
    examples: Examples | None = None
    is_only_tried: bool = False  # The update has changed nothing yet, so even an optimizer's own fault can be skipped.


class FailedStep(NamedTuple):
    """What a replay of a step has shown of the exception that ended it."""

    tensors: Sequence[tuple[str, Value, Moment]] = ()  # Those that were computed on the way there.
    batch: Batch | None = None
    op: TracedOp | None = None  # The op that raised inside compiled code, where Python has no frames to show.
    examples: Examples | None = None  # The rows of the batch that make that op raise.


class ReplayedPass(NamedTuple):
    """The pass of a spiking step that had the highest loss, or the largest gradients."""

    why_not: str = ""  # It cannot be run again, for this reason.
    batch: Batch | None = None
    tensors: Sequence[tuple[str, Value, Moment]] = ()
    stack: tuple[Line, ...] = ()  # Its model was called from here.
    passes: int = 1  # The update has so many losses.
    recorded: RecordedPass | None = None  # It is there unless `why_not` says otherwise.
