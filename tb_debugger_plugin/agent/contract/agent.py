"""The events that an adapter reports to the agent, and the facts that it may read there."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ...schema.catalog import Line, TensorInfo
from ...schema.health import Rule
from ...schema.moment import Moment
from ..demand import Demand
from ..setup import Setup
from ..values import State, Value
from .adapter import FrameworkAdapter
from .evidence import BadOutput, Job, Load, MarkedLines, ModelCall, Placement, Suspect, Update, Write


class FaultEvents(Protocol):
    """The evidence for the fault policy. It is ignored unless the demand says `until_nan`."""

    def loss_computed(self, adapter: FrameworkAdapter, loss: Any) -> None:
        """Note a loss, to be checked together with the next update's gradients."""

    def gradients_dropped(self, adapter: FrameworkAdapter) -> None:
        """Forget the losses so far, since the program has thrown their gradients away."""

    def check(self, adapter: FrameworkAdapter, update: Update) -> bool:
        """Apply the fault policy, and return whether the adapter must leave the update unapplied."""

    def found_finite(self, update: Update) -> None:
        """Count an update whose losses and gradients compiled code has checked. Only its three numbers are read."""

    def checkpoint_saved(self) -> None:
        """Have the state audited, after the program has saved it. On any but the training thread it does nothing."""

    def audit_state(self) -> None:
        """Have the state audited, since the step has put a NaN or an Inf into it."""

    def model_released(self, state: Iterable[State]) -> None:
        """Have a model audited that is being freed. It never pauses or raises: what it finds is answered later."""

    def nonfinite_seen(
        self, adapter: FrameworkAdapter, suspect: Suspect, site: Hashable, moment: Moment | None = None
    ) -> None:
        """Report a non-finite value outside an update, at most once for each batch.

        `site` tells one place in the code from another. The `moment` is given if the value's batch is over.
        """

    def wants_output(self, call: ModelCall) -> bool:
        """Return whether the outputs of the call just reported are to be looked at. A training step's are not."""

    def outputs_passed(self, count: int = 1, were_cleaned: bool = False) -> None:
        """Count calls whose outputs held no NaN or +Inf, or only such as the program has dealt with."""

    def nonfinite_output(self, adapter: FrameworkAdapter, output: BadOutput) -> None:
        """Report a call whose output holds a NaN or +Inf, ahead of the next batch's `model_called`.

        Nothing else of its batch goes to `nonfinite_seen`. It may pause, and raises only if the user quits pdb.
        """


class DataEvents(Protocol):
    """The evidence on what a run begins with."""

    @property
    def wants_scores(self) -> bool:
        """Whether the first loss was high, so that a sample is worth taking even where it is costly."""

    def scores(self, kind: str, value: Value) -> None:
        """Report what a sampled step's loss is made of: `logits` or a `softmax` by the last axis, or `binary_logits`.

        These kinds may also be given to `HealthEvents.activation`.
        """

    def checkpoint_loaded(self, is_lenient: bool, describe: Callable[[], Load]) -> None:
        """Report a load of weights, at any time. `describe` is called at once, or never."""

    def batch_loaded(self, loader: int, number: int, workers: int, tensors: Iterable[Value]) -> None:
        """Report one of the first `workers + 2` batches of a loader whose workers take turns."""


class HealthEvents(Protocol):
    """What Health measures. An adapter reports these while the demand says that Health samples."""

    @property
    def data(self) -> DataEvents: ...

    def measuring(self) -> AbstractContextManager[None]:
        """Surround an adapter's own work for Health. An error in it costs the sample, and the checking goes on."""

    def output(self, name: str, value: Value) -> None:
        """Report a layer's output, or a model's input. It may have only the batch's first rows."""

    def activation(self, kind: str, layers: Sequence[str], value: Value) -> None:
        """Report a `relu`, `tanh` or `sigmoid` op. `layers` return its output or led to its input, nearest first."""

    def updating(
        self, weights: Iterable[str], gradients: Mapping[str, Value], scale: Callable[[], float] | None
    ) -> None:
        """Report the gradients that `weights` are about to be given. `scale` reads the loss scale that they carry."""

    def computed(self, weight: str, gradient: Value) -> None:
        """Report a weight's gradient, whether or not an optimizer will be given it."""

    def weights_placed(self, placements: Mapping[str, Placement]) -> None:
        """Report which weights the optimizers have, in a framework whose optimizers say so ahead of their updates."""

    def passes_discarded(self, count: int, line: Line | None) -> None:
        """Report backward passes whose gradients this line has zeroed before anything used them."""

    def loss_seen(self, line: Line | None) -> None:
        """Report the line that has computed the loss, unless the list of tensors has it."""

    def schedule_seen(self, line: Line | None, follows_loss: bool) -> None:
        """Report a learning rate's schedule, in any step. One that `follows_loss` lowers the rate at plateaus."""

    def looked(self, rule: Rule, why_not: str = "") -> None:
        """Report that a rule of the adapter's own has had something to judge, or why it could not."""

    def update_skipped(self) -> None:
        """Report that a loss scaler has skipped the update."""

    def find(self, rule: Rule, step: int, text: str, line: Line | None) -> None:
        """Report a finding that is particular to the framework. It may come in any step."""

    def withdraw(self, rule: Rule) -> None:
        """Take back what was given to `find`, which has turned out to be harmless."""

    def symptom(self, rule: Rule, text: str, line: Line | None, remedy: str = "") -> None:
        """Report something that becomes a finding if the next samples show it too."""

    def check_broadcast(self, op: str, shapes: Sequence[Sequence[int | None]], step: int, line: Line | None) -> None:
        """Report an op outside any model that has combined a prediction and a target of these shapes."""


class LiveEvents(Protocol):
    """What the Live view needs besides `tensor_computed`."""

    def capture_late(self, name: str, gradient: Value, moment: Moment) -> None:
        """Report a gradient that Live wanted at `moment`, and that came only in a later step, as a GAN's fakes' do."""


class LineEvents(Protocol):
    """Breakpoints on the lines of compiled code, whose Python does not run."""

    def marked_lines(self) -> MarkedLines:
        """Return the lines that have a breakpoint now."""

    def traced_line_ran(self, stack: tuple[Line, ...], results: Mapping[str, Value]) -> None:
        """Report that the ops have run which the stack's last line made. That line has a breakpoint."""


class Listing(Protocol):
    """The tab's list of tensors, and its notices."""

    def known(self, name: str) -> TensorInfo | None:
        """Return the tensor's description, if it is listed."""

    def declare(self, info: TensorInfo) -> None:
        """List a tensor, or replace its description. A tensor is declared before it is reported."""

    def announce(self, infos: Iterable[TensorInfo]) -> None:
        """List tensors that have not run yet, unless they are listed already."""

    def notice(self, key: str, text: str) -> None:
        """Keep a remark on screen, until one with the same key and no text withdraws it."""


class Agent(Protocol):
    """The agent as an adapter sees it: the events of a step, and the parts that take the others."""

    @property
    def faults(self) -> FaultEvents: ...
    @property
    def health(self) -> HealthEvents: ...
    @property
    def live(self) -> LiveEvents: ...
    @property
    def lines(self) -> LineEvents: ...
    @property
    def listing(self) -> Listing: ...
    @property
    def error_boundary(self) -> AbstractContextManager[None]: ...

    @property
    def attempt(self) -> Callable[[str], AbstractContextManager[object]]:
        """Gives a context for a part of an explanation, named as in "read the batch". An error costs only that part."""

    @property
    def tracing(self) -> Callable[[], AbstractContextManager[object]]:
        """Gives a context for tracing an op. An error in it costs the certainty of an origin, and not the checking."""

    @property
    def setup(self) -> Setup: ...
    @property
    def demand(self) -> Demand: ...
    @property
    def moment(self) -> Moment: ...
    @property
    def job(self) -> Job | None: ...
    @property
    def wired_at(self) -> Mapping[str, tuple[Line, ...]]: ...
    @property
    def has_optimizer(self) -> bool: ...
    @property
    def is_between_steps(self) -> bool:
        """Whether neither a step nor an evaluation batch is running."""

    def report_gap(self, key: str, text: str) -> None:
        """Report training that is out of the adapter's sight, so that the run is not called clean."""

    def joined_job(self, job: Job, timeout: str) -> None:
        """Report that the process is a rank. `timeout` says when the others give up waiting for a paused one."""

    def layer_wired(self, layer: str, stack: tuple[Line, ...]) -> None:
        """Report the line that wired a built-in layer or an op into a functional model, which runs no user code."""

    def optimizer_made(self, optimizer: object | None) -> None:
        """Report a new optimizer. None stands for a trainer that will make its optimizer later."""

    def model_added(self, replaces_another: bool) -> None:
        """Report a model that is met for the first time, once its tensors have been announced."""

    def model_called(self, call: ModelCall) -> None:
        """Report a model's call, which may begin a step, a pass or an evaluation batch."""

    def pass_abandoned(self) -> None:
        """Report that an exception has left a model's call."""

    def name_call(self, layer: str) -> str:
        """Count this call of the layer, and return its name: `fc` for the first in a pass, then `fc@2`."""

    def before_watch(self, name: str) -> None:
        """Report a call of `tbdbg.watch` outside traced code, ahead of its tensor."""

    def tensor_computed(
        self, name: str, value: Value, write: Write | None = None, traced: tuple[Line, ...] = ()
    ) -> None:
        """Report a tensor, with `write` if it can be edited. `traced` holds the frames inside compiled code."""

    def backward_began(self) -> None:
        """Report a backward pass, ahead of its losses."""

    def backward_ended(self) -> None:
        """Report the end of a backward pass. The next model call begins another pass."""

    def update_began(self, optimizer: object) -> None:
        """Report that an optimizer is about to apply its gradients."""

    def gradients_ready(
        self, gradients: Mapping[str, tuple[Value, Write | None]], traced: tuple[Line, ...] = ()
    ) -> None:
        """Report the gradients that are about to be applied."""

    def update_ended(self, optimizer: object) -> None:
        """Report that the update has been applied or skipped."""

    def updates_ran(self, optimizer: object, count: int) -> None:
        """Report whole steps that compiled code has run while nothing was asked for."""

    def break_here(self, traced: tuple[Line, ...] = ()) -> None:
        """Report a call of `tbdbg.breakpoint`."""

    def request_step(self) -> None:
        """Report a call of `tbdbg.step`."""

    def waiting_in_framework(self) -> AbstractContextManager[None]:
        """Surround a wait inside the framework, whose own threads may pause, so that Ctrl-C still reaches them."""
