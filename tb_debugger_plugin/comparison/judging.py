"""The walk through two recordings side by side, with a verdict on every tensor that both have."""

from collections.abc import Iterable

from ..saved.runs import StoredRun
from .backward import BackwardPass
from .forward import ForwardPass
from .matching import Matcher, Pairs
from .rounding import Rounding, Upstream
from .steps import FORWARD, NothingInCommon, Step, is_weight, paired_passes, paired_steps, steps_of
from .tensors import Tensor
from .verdicts import Verdict
from .weights import Weights

_SHARE_OF_WEIGHTS = 0.1  # Two unrelated classifiers still have their last biases in common.


class Judgement:
    """All verdicts on two recordings. Making it does the work, and may raise `Unreadable` or `NothingInCommon`."""

    def __init__(self, a: StoredRun, b: StoredRun, tolerance: float | None) -> None:
        self.runs, self.tolerance = (a, b), tolerance
        self.recorded = steps_of(a), steps_of(b)
        self.steps = paired_steps(*self.recorded)
        self.verdicts: list[Verdict] = []  # They come in the order of execution.
        self.has_merged_passes = False
        self._rounding, self._upstream = Rounding(tolerance), Upstream()
        self._state = [_first_of_each(step.state.values() for step in run) for run in zip(*self.steps, strict=True)]
        self._matcher = Matcher(*self._state)
        self._weights = Weights(self._matcher.state, self._rounding)
        self._forward: tuple[list[list[Tensor]], list[list[Tensor]]] = [], []
        for place, (first, second) in enumerate(self.steps):
            for verdict in self._judge_step(first, second):
                verdict.step = place
                self.verdicts.append(verdict)
        self.first = next((each for each in self.verdicts if each.ruling.differs), None)
        if not self._has_something_in_common():
            raise NothingInCommon("their inputs differ, and hardly a weight or a layer of one has a match in the other")

    def _judge_step(self, a: Step, b: Step) -> list[Verdict]:
        verdicts = self._weights.begin_step(a, b)
        of_layers: list[Verdict] = []  # These gradients have yet to lead to the weights'.
        for part, passes in enumerate(paired_passes(a, b)):
            self.has_merged_passes |= passes.is_merged
            tensors = [[each for each in run if each.entry.role in FORWARD] for run in passes[:2]]
            for run, each in zip(self._forward, tensors, strict=True):
                run += [] if passes.is_cut else [each]
            pairs = self._matcher.forward(*tensors)
            forward = ForwardPass(passes, pairs, self._weights, self._rounding, self._upstream)
            self._upstream = forward.upstream.with_all(self._upstream) if part else forward.upstream
            backward = BackwardPass(passes, self._rounding, self._upstream)
            layers, weights = backward.of_layers(forward.verdicts), backward.of_weights(self._weights)
            of_layers += layers
            of_layers = [] if any(each.ruling.differs for each in weights) else of_layers
            own = [*forward.verdicts, *layers, *weights, *self._weights.update(passes, self._upstream)]
            for verdict in own:
                verdict.part = part
            verdicts += own
        for verdict in of_layers:
            verdict.ruling = verdict.ruling._replace(differs=False)
        return verdicts

    def matched(self) -> Pairs:
        """Return each weight, buffer and forward tensor that has been compared, once."""
        state = [(a, b) for a, b in self._matcher.state if a.name not in self._weights.reordered]
        forward = (each.subjects for each in self.verdicts if each.role in FORWARD)
        return list({(a.name, b.name): (a, b) for a, b in (*state, *forward)}.values())

    def unmatched(self, side: int) -> list[Tensor]:
        names = {pair[side].name for pair in self.matched()}
        return [each for each in _first_of_each([self._state[side], *self._forward[side]]) if each.name not in names]

    def _has_something_in_common(self) -> bool:
        alike = [a for a, b in self.matched() if a.shape == b.shape]
        elements = min(sum(each.size for each in run if is_weight(each)) for run in self._state)
        if sum(each.size for each in alike if is_weight(each)) > _SHARE_OF_WEIGHTS * elements:
            return True
        if any(each.role == "input" and not each.ruling.differs for each in self.verdicts):
            return True
        layers = min(sum(map(_is_layer, _first_of_each(run))) for run in self._forward)
        return sum(map(_is_layer, alike)) > max(1, layers / 2) or bool(alike and not elements)


def _is_layer(tensor: Tensor) -> bool:
    return tensor.entry.role == "output" and not tensor.entry.is_container


def _first_of_each(groups: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    found: dict[str, Tensor] = {}
    for tensor in (tensor for each in groups for tensor in each):
        found.setdefault(tensor.name, tensor)
    return list(found.values())
