"""This is the contract between the agent and the adapter of a framework.

An adapter reports events to `Agent`, and offers the operations of `Adapter`. It decides nothing: what a step is,
when to stop and what follows from a fault are the agent's to say. Besides this module, an adapter may import only
the plain data and functions of `demand`, `values`, `stacks`, `call_names`, `console`, `attention`,
`variables.frames`, `faults.origins` and `faults.examples`.

**Order.** A step reports `model_called`, its tensors, `backward_began`, `loss_computed`, `backward_ended`, then
`update_began`, `gradients_ready`, `check` and `update_ended`. Everything up to `backward_ended` may repeat. Compiled
code may report a whole step around one call, and `check` it after the update, with a `Rollback`.

**State.** The agent addresses state by name and never holds on to it between calls. An adapter for a framework
without mutable objects can so answer from the arguments of the call in progress, and hand on edits and rollbacks
as that call's results. Raw tensors inside a `Suspect` are opaque to the agent, so an adapter is free to find an
origin by tracing ops as they run, or by replaying the step.

**Threads.** Events come from the program's threads, and any of them may block for as long as the program is
paused. Operations are called only from within an event, on its thread. `Agent.demand` may be replaced at any
time from another thread: read it once for each decision.

**Errors.** An adapter does its own work inside `with agent.error_boundary`, and runs the user's code outside it.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from ..schema.catalog import Line, TensorInfo
from ..schema.health import Rule
from ..schema.moment import Moment
from ..schema.origin import Examples
from ..tensors.dtypes import Array
from .demand import Demand
from .faults.examples import Blame
from .faults.origins import TracedOp
from .values import State, Value

# It takes an edited copy of a tensor, makes the program go on with it, and gives the value to show from then on.
# Where an edit could not take effect, the reason stands in its place.
Write: TypeAlias = Callable[[Array], Value] | str

# These lines have a breakpoint. Each comes with its file, and with the first line of its statement.
MarkedLines: TypeAlias = frozenset[tuple[str, int, int]]

# This is what a rank has found at an update. A bad loss says more than bad gradients, which all ranks share.
Verdict: TypeAlias = Literal["clean", "gradient", "loss"]


class ModelCall(NamedTuple):
    """A model has been called from outside any other."""

    model: str
    records_gradients: bool
    in_training_mode: bool = True  # A framework without such a mode leaves this true.
    has_weights: bool = True  # A batch may call a part without any, such as an activation, many times.


@dataclass(frozen=True)
class Job:
    """The process is one rank of this distributed job."""

    id: str
    rank: int
    size: int


class Suspect(NamedTuple):
    """This tensor must be finite."""

    kind: Literal["loss", "gradient", "weight", "value"]  # A `value` is any other that the program looks at.
    name: str
    tensor: Any  # Only the adapter looks inside it.


class Rollback(Protocol):
    """It takes back an update that compiled code applied before it could be checked."""

    def take_back(self) -> None:
        """Returns the state to what it was before the call, so that a stop shows clean weights."""

    def finish(self, keep_update: bool) -> None:
        """Applies the update again, or drops it for good. Counters and seeds move on either way."""


class Update(NamedTuple):
    """This is the evidence on one update. Before it is applied there are no `weights` to look at."""

    gradients: Sequence[Suspect] = ()
    weights: Sequence[Suspect] = ()
    # A loss scaler judges the gradients, and skips an overflow by itself. This reads its scale.
    scale: Callable[[], float] | None = None
    rollback: Rollback | None = None
    is_finite: bool = False  # The adapter's one sum has shown the losses and gradients to be so, and none are listed.
    # The adapter gives these three where it has read them anyway.
    loss: float | None = None  # This is the sum of the step's losses, which is what the gradients are of.
    norm: float | None = None  # This is of all the gradients together, unscaled and ahead of any clipping by norm.
    learning_rate: float | None = None


class Batch(NamedTuple):
    """This is all that one pass was given, which is enough to run it again."""

    # The model's arguments go by the tab's names, such as `input` and `input.mask`. What the loss was given besides
    # is `labels`, `labels.1` and so on. The batch as a data loader gave it is `loaded.0` or `loaded.key`.
    tensors: Mapping[str, Value]
    moment: Moment
    # The state of the random generators as the pass began, under names that only the framework's `restore` reads.
    generators: Mapping[str, Array] = {}


class Trace(NamedTuple):
    """This is how a suspect came to be non-finite."""

    end: TracedOp  # The op that made it, from which the chain leads back.
    caveat: str = ""  # It says why the chain may not lead to the true origin.
    # A replay computes the step's tensors again. These are shown at the stop if the step did not keep them.
    tensors: Sequence[tuple[str, Value, Moment]] = ()
    remark: str = ""  # It follows the cause.
    batch: Batch | None = None  # This is of the pass that went wrong.
    examples: Examples | None = None
    is_only_tried: bool = False  # The update has changed nothing yet, so even an optimizer's own fault can be skipped.


class FailedStep(NamedTuple):
    """This is what running a step again has shown of the exception that ended it."""

    tensors: Sequence[tuple[str, Value, Moment]] = ()  # These were computed on the way there.
    batch: Batch | None = None
    # Inside compiled code Python has no frames to show. This is the op that raised there, with its inputs.
    op: TracedOp | None = None
    examples: Examples | None = None  # These rows of the batch make that op raise.


class ReplayedPass(NamedTuple):
    """This is the pass of a spiking step that had the highest loss, or the largest gradients."""

    why_not: str = ""  # It cannot be run again, for this reason.
    batch: Batch | None = None
    tensors: Sequence[tuple[str, Value, Moment]] = ()
    stack: tuple[Line, ...] = ()  # Its model was called from here.
    size: int = 0  # Its batch has so many rows.
    passes: int = 1  # The update has so many losses.
    # These run it again, and give its loss, or a fixed multiple of its gradient norm, or None if that fails.
    measure: Callable[[Sequence[int]], float | None] | None = None  # Row `rows[i]` takes the place of row i.
    measure_kept: Callable[[Any], float | None] | None = None  # A batch from `keep_batch` takes the place of its own.
    describe: Callable[[Blame], Examples] | None = None


class Adapter:
    """The agent calls these operations. Each does nothing by default, for an adapter that has no such thing."""

    def apply(self, demand: Demand) -> None:
        """Turns the framework's hooks on or off to match. It is called whenever the program goes on from a stop."""

    def state(self) -> Iterator[State]:
        """Lists the weights, buffers, gradients and optimizer state, as they are now."""
        return iter(())

    def program_step(self, optimizer: object | None) -> int | None:
        """Gives the updates that the framework itself has counted, or None if it keeps no count."""
        return None

    def step_ended(self) -> None:
        """Lets go of what it kept for the step. It is called again for each optimizer that follows the first."""

    def checkpoint(self) -> None:
        """Copies the state that a forward pass can change. It is called ahead of an update's first pass."""

    def restore(self) -> None:
        """Returns that state to the checkpoint, because the batch is being skipped."""

    def written_weights(self) -> Sequence[Suspect]:
        """Gives the weights that the program's own code may have spoiled since this was last called."""
        return ()

    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        """Gives the first that holds a NaN or an Inf."""
        return None

    def find_origin(self, suspect: Suspect) -> Trace:
        """Follows a non-finite suspect back through the ops of the step."""
        raise NotImplementedError

    def trace_failure(self, error: BaseException) -> Trace | None:
        """The program has died of an error that complains of non-finite values. This follows the latest one back."""
        return None

    def failed_step(self, error: BaseException) -> FailedStep | None:
        """The program has died of this error. If its last step was recorded, this runs that up to the error."""
        return None

    def replay_pass(self, measure: Literal["loss", "gradient_norm"]) -> ReplayedPass:
        """The update that is being checked has spiked in this measure."""
        return ReplayedPass("this framework's steps cannot be run again")

    def keep_batch(self, most_bytes: int) -> object | None:
        """Copies as many rows as fit of the batch of the update that is being checked."""
        return None

    def agree(self, own: Verdict) -> Verdict | None:
        """Gives the worst that any rank has to say of a spike at this update, or None unless all of them say."""
        return None

    def exchange(self, own: bytes) -> Mapping[int, bytes]:
        """Publishes this to the job, and gives what some other ranks have published last. It never waits for them."""
        return {}

    def sample_ended(self, updated: Collection[str]) -> None:
        """Health has sampled a step that updated these weights. This is the last chance to `suspect` something."""

    def complete(self, batch: Batch, examples: Examples | None) -> tuple[Batch, Examples | None]:
        """Adds what only this adapter knows to its backend's account of a fault, such as seeds or indices."""
        return batch, examples

    def names_of(self, layer: object) -> tuple[str, str] | None:
        """Gives the name of one of its layers, and that of the input of the layer's model, if that is known."""
        return None

    def state_before_step(self) -> Mapping[str, Value]:
        """Gives the earlier values of the state that this step has changed already, such as moving averages."""
        return {}

    def settings(self) -> Mapping[str, Any]:
        """Gives as JSON data, under keys of its own, what restoring a saved stop needs besides `state`."""
        return {}

    def generator_state(self) -> bytes:
        """Gives the state of the framework's global random generators, which changes with each draw."""
        return b""

    def update_stack(self) -> tuple[Line, ...]:
        """Gives the lines that made the update which has just ended, if only this adapter can tell them."""
        return ()

    def program_ended(self) -> None:
        """Checks what it had left for the next step to look at."""

    def peek(self, item: object) -> Value | str | None:
        """Reads a variable of the program without running any of the program's code, not even a property.

        It gives None for an object that is no tensor of this framework, and the reason for one that has no numbers.
        """
        return None

    def runs_eagerly(self) -> bool:
        """Says whether this thread's Python code computes numbers, and is neither being traced nor replayed."""
        return True

    def entry_points(self) -> Sequence[tuple[type, str]]:
        """Gives the methods beneath which most of a step's Python code runs."""
        return ()

    def watch(self, name: str, tensor: object) -> bool:
        """Reports a tensor of `tbdbg.watch`, and says whether it was this adapter's."""
        return False

    def defer(self, request: Literal["breakpoint", "step"]) -> bool:
        """Says whether code is being traced, and then notes the request, to be made each time that code runs."""
        return False


class HealthEvents(Protocol):
    """An adapter reports these while the demand says that Health samples."""

    def output(self, name: str, value: Value) -> None:
        """A layer has given this, or a model has been given it. It may have only the batch's first rows."""

    def activation(self, kind: str, layers: Sequence[str], value: Value) -> None:
        """A `relu`, `tanh` or `sigmoid` op has run. `layers` return its output or led to its input, nearest first."""

    def updating(
        self, weights: Iterable[str], gradients: Mapping[str, Value], scale: Callable[[], float] | None
    ) -> None:
        """The gradients are about to be applied to `weights`. `scale` reads the loss scale that they still carry."""

    def computed(self, weight: str, gradient: Value) -> None:
        """The weight has a gradient, whether or not an optimizer will be given it."""

    def update_skipped(self) -> None:
        """A loss scaler has skipped the update."""

    def find(self, rule: Rule, step: int, text: str, line: Line | None) -> None:
        """The adapter has seen a fault of its framework's own. This may come in any step."""

    def withdraw(self, rule: Rule) -> None:
        """What the adapter gave to `find` has turned out to be no fault."""

    def suspect(self, rule: Rule, text: str, line: Line | None) -> None:
        """The adapter has seen something that is a fault if the next samples show it too."""

    def check_broadcast(self, op: str, shapes: Sequence[Sequence[int | None]], step: int, line: Line | None) -> None:
        """An op outside any model has combined a prediction and a target of these shapes."""


class LiveEvents(Protocol):
    """An adapter reports this while Live is open."""

    def capture_late(self, name: str, gradient: Value, moment: Moment) -> None:
        """A tensor that Live wanted at `moment` has got its gradient only in a later step, as a GAN's fakes do."""


class Listing(Protocol):
    """An adapter describes its tensors, and its own limits, to the tab through this."""

    def known(self, name: str) -> TensorInfo | None:
        """Gives the tensor's description, if it is listed."""

    def declare(self, info: TensorInfo) -> None:
        """Lists a tensor, or replaces its description. A tensor is declared before it is reported."""

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        """Lists tensors that have not run yet, unless they are listed already."""

    def notice(self, key: str, text: str) -> None:
        """Keeps a remark on screen, until one with the same key and no text withdraws it."""


class Agent(Protocol):
    """An adapter reports these events."""

    demand: Demand
    # By layer or op of a Keras functional model that runs none of the user's code: the line that wired it in.
    wired_at: dict[str, tuple[Line, ...]]
    job: Job | None
    traces_ops: bool  # The user wants every op watched as it runs, in place of a replay.

    @property
    def error_boundary(self) -> AbstractContextManager[None]: ...
    @property
    def listing(self) -> Listing: ...
    @property
    def health(self) -> HealthEvents: ...
    @property
    def live(self) -> LiveEvents: ...
    @property
    def moment(self) -> Moment: ...
    @property
    def has_optimizer(self) -> bool: ...
    @property
    def is_between_steps(self) -> bool:
        """Says whether neither a step nor an evaluation batch is running."""

    @property
    def can_pause(self) -> bool:
        """Says whether a TensorBoard is there to release the program."""

    @property
    def only_checks(self) -> bool:
        """Says whether nobody will ever look at a tensor, so that only Health ever changes the demand."""

    @property
    def shows_faults(self) -> bool:
        """Says whether a fault's tensors are wanted, for the tab or for a saved stop."""

    @property
    def ends_at_fault(self) -> bool:
        """Says whether the first fault ends the run."""

    @property
    def never_lets_through(self) -> bool:
        """Says whether every bad update will be dropped, because nobody is ever asked."""

    def cannot_see(self, key: str, text: str) -> None:
        """Some of the training is out of the adapter's sight, so the run must not be called clean."""

    def joined(self, job: Job, timeout: str) -> None:
        """`timeout` says when the other ranks give up waiting for a paused one."""

    def optimizer_made(self, optimizer: object | None) -> None:
        """None stands for a trainer that will make its optimizer later."""

    def model_added(self, replaces_another: bool) -> None:
        """The adapter has met a model for the first time, and has announced its tensors."""

    def model_called(self, call: ModelCall) -> None:
        """This may begin a step, a pass or an evaluation batch."""

    def pass_abandoned(self) -> None:
        """An exception has left a model's call."""

    def name_call(self, layer: str) -> str:
        """Gives the name for this call of the layer: `fc` for the first in a pass, then `fc@2`."""

    def before_watch(self, name: str) -> None:
        """`tbdbg.watch` has been called outside traced code."""

    def tensor_computed(
        self, name: str, value: Value, write: Write | None = None, traced: tuple[Line, ...] = ()
    ) -> None:
        """`write` is given if it can be edited. `traced` holds the frames inside compiled code, which Python lacks."""

    def backward_began(self) -> None:
        """The losses follow this."""

    def loss_computed(self, adapter: Adapter, loss: Any) -> None:
        """The loss is checked together with the next update's gradients."""

    def backward_ended(self) -> None:
        """The next model call begins another pass."""

    def update_began(self, optimizer: object) -> None:
        """An optimizer is about to apply its gradients."""

    def gradients_ready(
        self, gradients: Mapping[str, tuple[Value, Write | None]], traced: tuple[Line, ...] = ()
    ) -> None:
        """These are about to be applied."""

    def check(self, adapter: Adapter, update: Update) -> bool:
        """Applies the fault policy, and says whether the adapter must leave the update unapplied."""

    def found_finite(self, update: Update) -> None:
        """Compiled code has checked its own losses and gradients. Only the update's three numbers are read."""

    def sighted(self, adapter: Adapter, suspect: Suspect, site: Hashable, moment: Moment | None = None) -> None:
        """A non-finite value has turned up outside an update. It is reported at most once for each batch.

        `site` tells one place in the code from another. The `moment` is given if the value's batch is over.
        """

    def gradients_dropped(self, adapter: Adapter) -> None:
        """The program has thrown away the gradients of the losses so far, so no update will consume those."""

    def update_ended(self, optimizer: object) -> None:
        """The update has been applied or skipped."""

    def updates_ran(self, optimizer: object, count: int) -> None:
        """Compiled code has run whole steps while nothing was asked for."""

    def break_here(self, traced: tuple[Line, ...] = ()) -> None:
        """`tbdbg.breakpoint` has been reached."""

    def marked_lines(self) -> MarkedLines:
        """Compiled code asks for these, since its Python lines do not run."""

    def traced_line_ran(self, stack: tuple[Line, ...], results: Mapping[str, Value]) -> None:
        """Compiled code has run the ops that the stack's last line made, which has a breakpoint."""

    def request_step(self) -> None:
        """`tbdbg.step` has been reached."""

    def handing_over(self) -> AbstractContextManager[None]:
        """This thread is about to wait in the framework, whose own threads may pause."""
