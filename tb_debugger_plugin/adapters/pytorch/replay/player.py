"""This runs a recording again, eagerly and under the tracer, and leaves the program as it found it."""

import gc
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ....agent.call_names import CallNames
from ....agent.faults.origins import Flow, TracedOp, next_order
from ....agent.stacks import resolved
from ....agent.values import Flaws, Value
from ....schema.moment import Moment
from ....tensors.dtypes import real as real_numbers
from ....tensors.limits import MIB
from .. import private, reductions
from ..dataflow import accumulators_of
from ..origins.tracer import Tracer
from ..values import TorchValue, is_readable
from .entries import Entry, Held, Made, tensors_in, unpack
from .guard import CannotReplay, Guard
from .preserving import preserving

SHOWN_BYTES = 512 * MIB
_TOLERANCE = 0.05  # Compiled kernels, and those that add in any order, round differently.


class CaughtUp(BaseException):
    """The replay has come as far as the real call, which is still running."""


class Replay:
    """It is one repetition of a recording, in search of one suspect."""

    def __init__(self, entries: Sequence[Entry], tracer: Tracer, guard: Guard, suspect: Any, shows: bool) -> None:
        """The suspect is an entry's result, a loss or a gradient. With `shows`, the layers' outputs are kept."""
        self.tracer, self.guard, self.shows = tracer, guard, shows
        self.found: TracedOp | None = None  # This made the replay's counterpart of the suspect non-finite.
        self.differs = False  # Some result is not what the program got.
        self.failure = ""  # This says why some entry could not be run.
        self.substitutes: Mapping[Held, Any] = {}  # A trial runs on these in the place of the program's tensors.
        self.measures_gradients = False
        # The first is the last entry's, as its backward pass was given it. The second is known if it was asked for.
        self.loss: float | None = None
        self.gradient_norm: float | None = None
        self.has_bad_gradient = self.has_raised_again = False
        # Else a weight's gradient is let go as soon as it proves finite, so that there is no second set of them.
        self.keeps_gradients = True
        self.has_overflowed = False  # Some tensor that was to be shown found no room.
        self.only_moment: Moment | None = None  # Once this is set, only the tensors of that pass are shown.
        self.names = CallNames()
        self.first_bad_compiled: TracedOp | None = None
        self.backward_ended = 0
        self._shown: dict[str, tuple[Value, Moment, bool]] = {}
        self.entry: Entry | None = None
        self._entries, self._suspect = entries, suspect
        self._values: dict[Made | Held, Any] = {}
        self._gradients: dict[int, tuple[Any, Any]] = {}  # These are the weights, with the program's own gradients.
        self._losses: Iterator[Any] = iter(())
        self._losses_left = self._shown_bytes = self._derived_bytes = 0
        self._unclaimed: list[Held] = []
        self._other_threads = set(threading.enumerate())

    def run(self, with_backward: bool, weights: Sequence[Any], note_loss: Callable[[Any, Any], None]) -> None:
        """`note_loss` is given each loss that a backward pass starts from, as it was and as it is replayed."""
        entries, self._note_loss = self._entries, note_loss
        self._follows_gradients = with_backward and not self.substitutes
        last_use = {each: entry for entry in entries for each in entry.inputs}
        self._unclaimed = [each for each in last_use if isinstance(each, Held) and (each.maker or _is_flawed(each))]
        with self._isolated(weights):
            for entry in entries:
                if self.entry and self.entry.moment != entry.moment:
                    self.names = CallNames()
                if not with_backward and self._is_for_show(entry):
                    self._play_for_show(entry)
                else:
                    self._play(entry, with_backward or not entry.needs_gradients)
                for each in (*entry.inputs, *entry.results):
                    if last_use.get(each, entry) is entry:
                        self._values.pop(each, None)
            for weight, gradient in self._gradients.values():
                if gradient is not None and gradient is self._suspect and weight.grad is not None:
                    self._examine(weight.grad)
            if self.measures_gradients:
                computed = (weight.grad for weight, _ in self._gradients.values() if is_readable(weight.grad))
                self.gradient_norm = math.hypot(*(TorchValue(each).norm() for each in computed))

    @contextmanager
    def _isolated(self, weights: Sequence[Any]) -> Iterator[None]:
        roots = [item for each in self._entries for item in (each.function, *each.args, *each.kwargs.values())]
        with ExitStack() as stack:
            stack.enter_context(preserving(roots))
            stack.callback(self.guard.undo)
            stack.callback(self._give_gradients_back)
            stack.callback(self._values.clear)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(private.without_saved_tensor_hooks())
            self._set_gradients_aside(weights)
            yield

    def _set_gradients_aside(self, weights: Sequence[Any]) -> None:
        for weight in weights:
            if id(weight) not in self._gradients and weight.is_leaf and weight.requires_grad:
                self._gradients[id(weight)] = weight, weight.grad
                weight.grad = None

    def _give_gradients_back(self) -> None:
        for weight, gradient in self._gradients.values():
            if weight.grad is not gradient:
                weight.grad = gradient

    def _is_for_show(self, entry: Entry) -> bool:
        """A bad loss is followed back without its backward pass, but the stop is to have that pass's gradients."""
        is_suspects = entry.role == "backward" and any(each is self._suspect for each in entry.losses)
        return is_suspects and self.shows and self._suspect is not None

    def _play_for_show(self, entry: Entry) -> None:
        failure, self.keeps_gradients = self.failure, False
        self._play(entry, runs=True)
        self.failure = failure

    def _play(self, entry: Entry, runs: bool) -> None:
        self.entry, self._losses, self._losses_left = entry, iter(entry.losses), len(entry.losses)
        if any(isinstance(each, Made) and each not in self._values for each in entry.inputs):
            return
        args = unpack(entry.args, self._value_of)
        kwargs = {name: unpack(each, self._value_of) for name, each in entry.kwargs.items()}
        if not runs:
            if entry.role == "backward":
                self.losses_met(list(tensors_in(args[0])))
            return
        try:
            with entry.surroundings.restored(), self.tracer.replaying(entry.stack):
                result = entry.function(*args, **kwargs)
        except CaughtUp:
            return
        except (Exception, SystemExit, CannotReplay) as error:
            self.has_raised_again = entry.has_raised
            if isinstance(error, CannotReplay) or not entry.has_raised:
                self.failure = self.failure or str(error).strip().partition("\n")[0] or type(error).__name__
            return
        self.differs |= entry.has_raised
        results = list(tensors_in(args[0] if entry.gives_target else result))
        self.differs |= len(results) != len(entry.results)
        if entry.is_compiled and self.tracer.is_tracing and (generators := entry.surroundings.generators):
            self.differs |= generators.have_moved()
        for made, tensor in zip(entry.results, results, strict=False):
            self._values[made] = tensor
            self._compare(made, tensor)
        if entry.role == "call":
            self._claim_escaped(entry)

    def _value_of(self, item: Made | Held) -> Any:
        if isinstance(item, Held) and item not in self._values:
            tensor = self.substitutes[item] if item in self.substitutes else item.real()
            self.differs |= item.copy is None and item.version != private.version(tensor) and item.node is None
            self.tracer.provenance.stands_for(tensor, item.tensor, is_unseen=item.node is not None)
            if item.node is not None:
                with private.unobserved(), torch.enable_grad():
                    tensor = tensor.detach().requires_grad_().view_as(tensor)
            self._set_gradients_aside([tensor])
            self._values[item] = tensor
            if item is self._suspect:
                self._examine(tensor)
        return self._values[item]

    def _compare(self, made: Made, tensor: Any) -> None:
        real = made.real()
        if made is self._suspect or (real is not None and real is self._suspect and not made.entry.needs_gradients):
            self._examine(tensor)
        if real is not None and made.version == private.version(real) and not made.entry.needs_gradients:
            self.differs |= _distance(real, tensor) > _TOLERANCE

    def _examine(self, tensor: Any) -> None:
        if self.found is None and is_readable(tensor) and (flaws := TorchValue(tensor).flaws()):
            stack = resolved(self.entry.stack) if self.entry else ()
            self.found = self.tracer.provenance.explain(private.local_shard(tensor), flaws, stack)

    def _claim_escaped(self, entry: Entry) -> None:
        """What a hook or an attribute took out of the real call, it has now taken out of the replayed one."""
        wanted = [each for each in self._unclaimed if each not in self._values and each.maker in (entry, None)]
        young = [each for each in gc.get_objects(0) if issubclass(type(each), torch.Tensor)] if wanted else []
        for held in wanted:
            real, node = held.real(), (held.node or 0) - entry.first_node + self.tracer.first_node
            alike = [each for each in young if each is not real and (each.grad_fn is None) == (held.node is None)]
            ranked = [
                (_distance(real, each), held.node is not None and private.sequence_number(each.grad_fn) != node, place)
                for place, each in enumerate(alike)
                if held.node is None or private.sequence_number(each.grad_fn) >= self.tracer.first_node
            ]
            distance, _, place = min(ranked, default=(float("inf"), 0, 0))
            if distance <= _TOLERANCE and (held.maker or self.tracer.provenance.source_of(alike[place])):
                self._values[held] = alike[place]
            elif held.maker:
                self.differs = True

    def losses_met(self, losses: list[Any]) -> None:
        for replayed, real in zip(losses, self._losses, strict=False):
            self._losses_left -= 1
            if real is None:
                continue
            self._note_loss(real, replayed)
            if self.entry is self._entries[-1] and is_readable(replayed):
                self.loss = (self.loss or 0) + mean_of(replayed)
            if real is self._suspect:
                self._examine(replayed)
            if self.entry and is_readable(real) and TorchValue(real).flaws():
                self.only_moment = self.only_moment or self.entry.moment

    def differentiate(self, outputs: list[Any], run: Callable[[], Any], writes_gradients: bool) -> Any:
        """Each backward pass of the replay comes through here, whether it is an entry or inside one."""
        self.losses_met(outputs)
        if self.guard.has_met_real_graph:
            raise CannotReplay("a module uses a tensor with a graph that it was not given as an argument")
        nodes = [node for each in outputs for node in accumulators_of(each)] if writes_gradients else []
        self._set_gradients_aside([node.variable for node in nodes])
        with ExitStack() as hooks:
            for node in nodes:
                hooks.enter_context(node.register_hook(partial(self._accumulated, node.variable)))
            result = run()
        # A reentrant checkpoint hides its weights from the graph.
        hidden = self._gradients.keys() - {id(node.variable) for node in nodes} if writes_gradients else ()
        for key in hidden:
            self._accumulated(self._gradients[key][0])
        if self.has_bad_gradient and self.entry:
            self.only_moment = self.only_moment or self.entry.moment
        self.backward_ended = next_order()
        if self.entry:
            self.entry.ended_at = self.backward_ended
        if self.entry and self.entry.end_node is None and self._losses_left <= 0:
            raise CaughtUp
        return result

    def _accumulated(self, weight: Any, *_: object) -> None:
        with private.unobserved():
            is_bad = is_readable(weight.grad) and bool(TorchValue(weight.grad).flaws())
            self.has_bad_gradient |= is_bad
            is_suspect = self._suspect is not None and self._gradients.get(id(weight), (None, None))[1] is self._suspect
            if not (self.keeps_gradients or is_suspect or (is_bad and self._follows_gradients)):
                weight.grad = None

    def compiled_code_ran(self, name: str, args: Any, result: Any) -> None:
        """A replay that leaves compiled code compiled sees only what goes in and what comes out."""
        outputs = [TorchValue(each) for each in tensors_in(result) if is_readable(each)]
        bad = next((each for each in outputs if each.flaws()), None)
        if bad and self.first_bad_compiled is None and self.entry:
            inputs = [TorchValue(each).snapshot() for each in tensors_in(args) if is_readable(each)]
            op, flows = f"torch.compile({name})", [Flow(Flaws(), each) for each in inputs]
            stack = resolved(self.tracer.stack())
            self.first_bad_compiled = TracedOp(op, op, "forward", stack, bad.flaws(), bad.snapshot(), flows)

    def show(self, name: str, tensor: Any, is_of_batch: bool) -> None:
        """Keeps a tensor for the stop. One that `is_of_batch` is the program's own, and true whatever differs."""
        moment = self.entry.moment if self.entry else Moment()
        if moment == self.only_moment or (moment.batch is None and self.only_moment is None):
            value, earlier = TorchValue(tensor), self._shown.pop(name, None)
            self._shown_bytes -= earlier[0].nbytes if earlier else 0
            if is_of_batch or self._shown_bytes + value.nbytes <= SHOWN_BYTES:
                self._shown_bytes += value.nbytes
                self._shown[name] = value.snapshot(), moment, is_of_batch
            else:
                self.has_overflowed = True

    def show_derived(self, name: str, value: Value) -> None:
        """A layer's input or attention weights never take the room of another tensor."""
        moment = self.entry.moment if self.entry else Moment()
        if moment == self.only_moment or (moment.batch is None and self.only_moment is None):
            earlier = self._shown.pop(name, None)
            self._derived_bytes -= earlier[0].held_bytes if earlier else 0
            if self._derived_bytes + value.held_bytes <= SHOWN_BYTES // 4:
                self._derived_bytes += value.held_bytes
                self._shown[name] = value.snapshot(), moment, False

    def tensors(self, only_batch: bool = False) -> list[tuple[str, Value, Moment]]:
        return [
            (name, value, at) for name, (value, at, is_of_batch) in self._shown.items() if is_of_batch or not only_batch
        ]

    def has_started(self, thread: threading.Thread) -> bool:
        return thread not in self._other_threads

    def was_given(self, tensor: Any) -> bool:
        """Says whether the tensor is the program's own, and not one that the replay has computed."""
        return any(isinstance(each, Held) and value is tensor for each, value in self._values.items())


def mean_of(loss: Any) -> float:
    return float(real_numbers(TorchValue(loss).numpy()).mean())


def _is_flawed(held: Held) -> bool:
    return not held.requires_grad and is_readable(held.real()) and bool(TorchValue(held.real()).flaws())


def _distance(real: Any, replayed: Any) -> float:
    if not (is_readable(real) and is_readable(replayed) and private.is_dense(real) and private.is_dense(replayed)):
        return 0.0 if type(real) is type(replayed) and real.layout == replayed.layout else float("inf")
    one, other = TorchValue(real).raw, TorchValue(replayed).raw
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return float("inf")
    if not (one.is_floating_point() and one.numel()):
        return 0.0
    with private.unobserved():
        return reductions.distance(one, other)
