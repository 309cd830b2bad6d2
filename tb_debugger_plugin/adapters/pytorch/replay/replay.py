"""One replay: it runs recorded calls again, eagerly and under the tracer, and leaves the program as it found it."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from ....agent.call_names import CallNames
from ....agent.faults.nonfinite.origins import Flow, TracedOp
from ....agent.faults.nonfinite.replays import SHOWN_BYTES, TOLERANCE
from ....agent.stacks import resolved
from ....agent.values import Flaws, Value
from ....schema.moment import Moment
from ....tensors.dtypes import real as real_numbers
from .. import private
from ..dataflow import nodes_behind
from ..origins.tracer import Tracer
from ..recording.calls import Call, HeldTensor, MadeTensor
from ..values import TorchValue, flaws_of, is_readable, tensors_in
from .escaped import Escaped, distance
from .guard import CannotReplay, Guard
from .overwrites import Overwrites

_HOOKS = "saved tensor hooks"


class CaughtUp(BaseException):
    """The signal that a replay has come as far as the real call, which is still running."""


class Request(NamedTuple):
    """What a replay is to run, and what is wanted of it."""

    calls: Sequence[Call]
    with_backward: bool
    suspect: Any = None  # Its origin is sought. It is a call's result or input, a loss, a gradient or its weight.
    shows: bool = False  # The layers' tensors are kept.
    only_moment: Moment | None = None  # Only those of this pass. By default, it is the pass that goes wrong.
    substitutes: Mapping[HeldTensor, Any] = {}  # A trial runs on these in the place of the program's tensors.
    measures_gradients: bool = False
    at_end: Callable[["Replay"], None] | None = None  # It is called while the state is still as the replay has left it.
    # An experiment gives these two, and nothing is differentiated. The first surrounds each call. The second is told
    # of a call's results or, if it has any, of its losses.
    around: Callable[[Call], AbstractContextManager[object]] = nullcontext
    on_results: Callable[[Call, Sequence[Any]], None] | None = None


class Replay:
    """One repetition of recorded calls, and what it has shown."""

    def __init__(
        self, request: Request, tracer: Tracer, guard: Guard, is_sharded: bool, on_loss: Callable[[Any, Any], None]
    ) -> None:
        """`on_loss` is given each loss that a backward pass starts from, as it was and as it is replayed."""
        self.tracer = tracer
        self.guard = guard
        self.overwrites = Overwrites()
        self.shows = request.shows
        self.found: TracedOp | None = None  # This made the replay's counterpart of the suspect non-finite.
        self.differs = bool(request.on_results)  # Some result is not what the program got.
        self.failure = ""  # This says why some call could not be run.
        # The first is the last call's, as its backward pass was given it. The second is known if it was asked for.
        self.loss: float | None = None
        self.gradient_norm: float | None = None
        self.has_bad_gradient = self.has_raised_again = False
        # Else a weight's gradient is let go as soon as it proves finite, so that there is no second set of them.
        self._keeps_gradients = is_sharded or _reads_gradients(request)
        # Clipping spreads a bad gradient to the others, and a few bad ones show that as well as all.
        self._room_for_bad_gradients = 0
        self._norms: list[float] = []  # Those of the gradients that were let go, if they are to be measured.
        self.has_overflowed = False  # Some tensor that was to be shown found no room.
        self._only_moment = request.only_moment
        self.names = CallNames()
        self.first_bad_compiled: TracedOp | None = None
        self._shown: dict[str, tuple[Value, Moment, bool]] = {}
        self._running: Call | None = None
        self._request = request
        self._calls = list(request.calls)
        self._last_backward = next((each for each in reversed(self._calls) if each.losses), None)
        self._suspect = request.suspect
        self._note_loss = on_loss
        self._values: dict[MadeTensor | HeldTensor, Any] = {}
        self._given: dict[int, HeldTensor] = {}  # The key is the identity of its value.
        self._gradients: dict[int, tuple[Any, Any]] = {}  # These are the weights, with the program's own gradients.
        self._losses: Iterator[Any] = iter(())
        self._losses_left = 0
        self._room = {False: SHOWN_BYTES, True: SHOWN_BYTES // 4}  # By whether a tensor is derived.
        self._escaped = Escaped(self._calls, tracer)
        # No backward pass follows these. The program's own graph may still be alive, and two would not fit.
        self._without_graph: set[Call] = set()
        self._other_threads = set(threading.enumerate())

    def run(self, weights: Sequence[Any]) -> None:
        calls, with_backward = self._calls, self._request.with_backward
        last_use = {each: call for call in calls for each in call.inputs}
        if self._request.substitutes:
            self.tracer.keep_no_values()
        if with_backward and not self._request.substitutes and any(each.role == "gradients" for each in calls):
            self._room_for_bad_gradients = sum(map(_size_of, filter(is_readable, weights))) // 4 + 1
        if self._request.on_results:
            self._without_graph = set() if _differentiates(calls) else set(filter(_is_only_forward, calls))
        elif self.tracer.is_tracing:
            self._without_graph = set(itertools.takewhile(_is_only_forward, reversed(calls)))
        with self._isolated(weights):
            for call in calls:
                if self._running and self._running.moment != call.moment:
                    self.names = CallNames()
                if not with_backward and self._is_for_show(call):
                    failure, self._keeps_gradients = self.failure, False
                    self._play(call, runs=True)
                    self.failure = failure
                else:
                    self._play(call, with_backward or not call.needs_gradients)
                for each in (*call.inputs, *call.results):
                    if last_use.get(each, call) is call:
                        self._values.pop(each, None)
            self.differs |= self.overwrites.settle()
            for weight, _ in self._gradients.values():
                if self._is_suspect(weight) and weight.grad is not None:
                    self._examine(weight.grad)
            if self._request.at_end:
                self._request.at_end(self)
            if self._request.measures_gradients:
                computed = (weight.grad for weight, _ in self._gradients.values() if is_readable(weight.grad))
                self.gradient_norm = math.hypot(*self._norms, *(TorchValue(each).norm() for each in computed))

    @contextmanager
    def _isolated(self, weights: Sequence[Any]) -> Iterator[None]:
        with ExitStack() as stack:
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

    def _is_for_show(self, call: Call) -> bool:
        """Return whether it is a bad loss's backward pass, which runs only to give the stop its gradients."""
        is_suspects = call.role == "backward" and any(each is self._suspect for each in call.losses)
        return is_suspects and self.shows and self._suspect is not None

    def _play(self, call: Call, runs: bool) -> None:
        self._running, self._losses, self._losses_left = call, iter(call.losses), len(call.losses)
        if any(isinstance(each, MadeTensor) and each not in self._values for each in call.inputs):
            return
        args, kwargs = call.arguments(self._value_of)
        if not runs:
            if call.role == "backward":
                self._losses_met(list(tensors_in(args[0])))
            return
        saves_nothing = call in self._without_graph
        counts = self.names.counts.copy() if saves_nothing else {}
        self._escaped.call_begins(call)
        try:
            saving = torch.autograd.graph.saved_tensors_hooks(_drop, _refuse) if saves_nothing else nullcontext()
            with call.context.restored(), self._request.around(call), saving, self.tracer.replaying(call.stack):
                result = call.function(*args, **kwargs)
        except CaughtUp:
            return
        except (Exception, SystemExit, CannotReplay) as error:
            if saves_nothing and _HOOKS in str(error):  # `torch.func` refuses to run under them.
                self.names.counts, self._without_graph = counts, set()
                self._play(call, runs)
                return
            self.has_raised_again = call.has_raised
            if isinstance(error, CannotReplay) or not call.has_raised:
                self.failure = self.failure or str(error).strip().partition("\n")[0] or type(error).__name__
            return
        self.differs |= call.has_raised
        results = list(tensors_in(args[0] if call.gives_target else result))
        if self._request.on_results and not call.losses:
            self._request.on_results(call, results)
        self.differs |= len(results) != len(call.results)
        if call.is_compiled and self.tracer.is_tracing and (generators := call.context.generators):
            self.differs |= generators.have_moved()
        for made, tensor in zip(call.results, results, strict=False):
            self._values[made] = tensor
            self._compare(made, tensor)
        for held, twin in self._escaped.claim(call):
            self.differs |= twin is None
            if twin is not None:
                self._values[held], self._given[id(twin)] = twin, held

    def _value_of(self, item: MadeTensor | HeldTensor) -> Any:
        if isinstance(item, HeldTensor) and item not in self._values:
            tensor = self._request.substitutes.get(item, item.real())
            self.differs |= item.copy is None and item.version != private.version(tensor) and item.node is None
            self.tracer.provenance.stands_for(tensor, item.tensor, is_unseen=item.node is not None)
            if item.node is not None:
                with private.unobserved(), torch.enable_grad():
                    tensor = tensor.detach().requires_grad_().view_as(tensor)
            self._set_gradients_aside([tensor])
            self._values[item], self._given[id(tensor)] = tensor, item
            if item is self._suspect:
                self._examine(tensor)
        return self._values[item]

    def _compare(self, made: MadeTensor, tensor: Any) -> None:
        real = made.real()
        if made is self._suspect or (real is not None and real is self._suspect and not made.call.needs_gradients):
            self._examine(tensor)
        is_intact = real is not None and made.version == private.version(real) and not made.call.needs_gradients
        if is_intact and not self.differs and distance(real, tensor) > TOLERANCE:
            self.overwrites.note_unlike(tensor)

    def _examine(self, tensor: Any) -> None:
        if self.found is None and (flaws := flaws_of(tensor)):
            stack = resolved(self._running.stack) if self._running else ()
            self.found = self.tracer.provenance.explain(private.local_shard(tensor), flaws, stack)

    def _losses_met(self, losses: list[Any]) -> None:
        for replayed, real in zip(losses, self._losses, strict=False):
            self._losses_left -= 1
            if real is None:
                continue
            if self._request.on_results and self._running:
                self._request.on_results(self._running, [replayed])
                continue
            self._note_loss(real, replayed)
            if self._running is self._calls[-1] and is_readable(replayed):
                self.loss = (self.loss or 0) + mean_of(replayed)
            if real is self._suspect:
                self._examine(replayed)
            if self._running and flaws_of(real):
                self._only_moment = self._only_moment or self._running.moment

    def differentiate(self, outputs: list[Any], run: Callable[[], Any], writes_gradients: bool) -> Any:
        """Run a backward pass of the replay, whether it is a recorded call or inside one."""
        self._losses_met(outputs)
        if self._request.on_results and writes_gradients:
            raise CaughtUp
        if self.guard.has_met_real_graph:
            raise CannotReplay("a module uses a tensor with a graph that it was not given as an argument")
        graph = list(nodes_behind(*(each.grad_fn for each in outputs))) if writes_gradients else []
        nodes = [node for node in graph if hasattr(node, "variable")]
        self._set_gradients_aside([node.variable for node in nodes])
        with ExitStack() as hooks:
            for node in nodes:
                hooks.enter_context(node.register_hook(partial(self._accumulated, node.variable)))
            result = run()
        # A custom Function, as a reentrant checkpoint is, may hide weights from the graph. So may a wrapper's hooks.
        may_hide = self._keeps_gradients or any(isinstance(node, BackwardCFunction) for node in graph)
        if writes_gradients and (may_hide or self._running is self._last_backward):
            for key in self._gradients.keys() - {id(node.variable) for node in nodes}:
                self._accumulated(self._gradients[key][0])
        if self.has_bad_gradient and self._running:
            self._only_moment = self._only_moment or self._running.moment
        order = self.tracer.note_backward_end()
        if self._running:
            self._running.note_backward_end(order)
        if self._running and self._running.end_node is None and self._losses_left <= 0:
            raise CaughtUp
        return result

    def _accumulated(self, weight: Any, *_: object) -> None:
        with private.unobserved():
            is_bad = bool(flaws_of(weight.grad))
            self.has_bad_gradient |= is_bad
            if self._keeps_gradients or self._is_suspect(weight):
                return
            if is_bad and self._room_for_bad_gradients > 0:
                self._room_for_bad_gradients -= _size_of(weight)
                return
            if self._request.measures_gradients and is_readable(weight.grad):
                self._norms.append(TorchValue(weight.grad).norm())
            weight.grad = None

    def _is_suspect(self, weight: Any) -> bool:
        """Return whether the suspect is its gradient. Where an engine has taken that away, the weight stands for it."""
        own = self._gradients.get(id(weight), (None, None))
        return self._suspect is not None and any(each is self._suspect for each in own)

    def compiled_code_ran(self, name: str, args: Any, result: Any) -> None:
        """Look at what went into and came out of compiled code, which is all that an untraced replay sees."""
        outputs = [TorchValue(each) for each in tensors_in(result) if is_readable(each)]
        bad = next((each for each in outputs if each.flaws()), None)
        if bad and self.first_bad_compiled is None and self._running:
            keep = self.tracer.spill.keep
            inputs = [keep(TorchValue(each)) for each in tensors_in(args) if is_readable(each)]
            op, flows = f"torch.compile({name})", [Flow(Flaws(), each) for each in inputs]
            stack = resolved(self.tracer.stack())
            self.first_bad_compiled = TracedOp(op, op, "forward", stack, bad.flaws(), keep(bad), flows)

    def show(self, name: str, value: Value, is_of_batch: bool = False, is_derived: bool = False) -> None:
        """Keep a tensor for the stop. One that `is_of_batch` is the program's own, and true whatever differs.

        Layers' inputs and attention weights are derived, and never take the room of another tensor.
        """
        moment = self._running.moment if self._running else Moment()
        if moment == self._only_moment or (moment.batch is None and self._only_moment is None):
            earlier = self._shown.pop(name, None)
            self._room[is_derived] += earlier[0].held_bytes if earlier else 0
            keep = self.tracer.spill.keep if is_of_batch else self.tracer.spill.try_keep
            if (is_of_batch or value.held_bytes <= self._room[is_derived]) and (kept := keep(value)):
                self._room[is_derived] -= value.held_bytes
                self._shown[name] = kept, moment, is_of_batch
            else:
                self.has_overflowed |= not is_derived

    def tensors(self, only_batch: bool = False) -> list[tuple[str, Value, Moment]]:
        return [(name, value, at) for name, (value, at, is_own) in self._shown.items() if is_own or not only_batch]

    def owns_thread(self) -> bool:
        """Return whether the replay has started this thread."""
        return threading.current_thread() not in self._other_threads

    def was_given(self, tensor: Any) -> bool:
        """Return whether the tensor is the program's own, and not one that the replay has computed."""
        return (held := self._given.get(id(tensor))) is not None and self._values.get(held) is tensor


def _reads_gradients(request: Request) -> bool:
    """Return whether all gradients are needed. The program's code may read any, but clipping need only spread a NaN."""
    calls, suspect = request.calls, request.suspect
    if _differentiates(calls):
        return True
    if request.measures_gradients and sum(each.role == "backward" for each in calls) > 1:
        return True
    return (suspect is None or isinstance(suspect, MadeTensor)) and any(each.role == "gradients" for each in calls)


def _differentiates(calls: Sequence[Call]) -> bool:
    """Return whether a gradient is taken inside the pass, as for a penalty."""
    return any(each.name == "grad" or (each.losses and each.role == "python") for each in calls)


def _size_of(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _is_only_forward(call: Call) -> bool:
    return not call.losses and call.role != "backward" and call.end_node is not None


def _drop(tensor: Any) -> None:
    """Save nothing for a backward pass."""


def _refuse(_: None) -> Any:
    raise RuntimeError(f"a backward pass ran under the debugger's {_HOOKS}")


def mean_of(loss: Any) -> float:
    return float(real_numbers(TorchValue(loss).numpy()).mean())
