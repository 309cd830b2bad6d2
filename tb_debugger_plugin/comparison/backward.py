"""The verdicts on a backward pass. The weights' gradients say whether it differs, and the layers' say where."""

import itertools
import math
from collections.abc import Sequence

from ..saved.run_format import Role
from .matching import split_call
from .rounding import Rounding, Ruling, Upstream, is_half_precision
from .steps import PassPair
from .tensors import Distance, Tensor, distance_between
from .verdicts import Verdict, scales_by_layer
from .weights import Weights

_SHARE_OF_LARGEST = 1e-3  # A gradient is measured against no less than this share of the step's largest.
_LEAST_LOSS_SCALE = 8
_MISSING = Distance(1.0, 1.0, 1.0)


class BackwardPass:
    """The judge of gradients. A layer's is no difference by itself: some runs lack it, as under checkpointing."""

    def __init__(self, passes: PassPair, rounding: Rounding, forward: Upstream) -> None:
        self._passes, self._rounding, self._forward = passes, rounding, forward
        self._gradients = [{(each.entry.role, each.name): each for each in run} for run in passes[:2]]
        self._loss_scale: float | None = None

    def of_layers(self, forward: Sequence[Verdict]) -> list[Verdict]:
        found: list[tuple[Verdict, Verdict]] = []
        for output in (each for each in reversed(forward) if each.role == "output"):
            a, b = self._gradients_of("output_gradient", output.subjects)
            if a and b and self._loss_scale is None:
                self._loss_scale = self._scale_between(a, b)
            if verdict := self._judge("output_gradient", output.subjects, self._loss_scale or 1.0):
                found.append((output, verdict))
        verdicts = [verdict for _, verdict in found]
        for (output, verdict), following in itertools.zip_longest(found, verdicts[1:]):
            if not (verdict.a and verdict.b) and not _is_where_gradients_stop(output, following):
                verdict.ruling = Ruling(False, 0.0)
        return verdicts

    def of_weights(self, weights: Weights) -> list[Verdict]:
        """Judge each weight's gradient at its layer's scale: that of a bias ahead of a norm is only rounding."""
        pairs = [(each, self._gradients_of("weight_gradient", (each.a, each.b))) for each in weights.now.values()]
        both = [(weight, a, b) for weight, (a, b) in pairs if a and b]
        ratios = sorted(self._scale_between(a, b) for _, a, b in both)
        factor = ratios[len(ratios) // 2] if ratios else 1.0
        # Some optimizers are handed gradients that still carry the loss scale. Any other factor is a difference.
        factor = factor if self._loss_scale in (factor, None) else 1.0
        sizes = ((each.a.entry.layer, max(a.root_mean_square, b.root_mean_square * factor)) for each, a, b in both)
        scales = scales_by_layer(sizes)
        least, verdicts = _SHARE_OF_LARGEST * max(scales.values(), default=0.0), []
        for weight, _ in pairs:
            scale = max(least, scales.get(weight.a.entry.layer, 0.0)) * math.sqrt(weight.a.size)
            if verdict := self._judge("weight_gradient", (weight.a, weight.b), factor, scale):
                verdicts.append((weight, verdict))
        distances = [verdict.distance for _, verdict in verdicts if math.isfinite(verdict.distance.error)]
        apart, total = (
            math.hypot(*(each.error * each.norm for each in distances)),
            math.hypot(*(each.norm for each in distances)),
        )
        for weight, verdict in verdicts:
            weight.note_gradient(verdict, apart / (total or 1))
        return [verdict for _, verdict in verdicts]

    def _gradients_of(self, role: Role, sources: tuple[Tensor, Tensor]) -> tuple[Tensor | None, Tensor | None]:
        a, b = (run.get((role, gradient_name(each.name))) for run, each in zip(self._gradients, sources, strict=True))
        return a, b

    def _scale_between(self, a: Tensor, b: Tensor) -> float:
        """Return the power of two by which a loss scaler has multiplied one run's float16 gradients, or 1."""
        if not (is_half_precision(self._forward.epsilon) and a.digest.norm and b.digest.norm):
            return 1.0
        factor = 2.0 ** round(math.log2(a.digest.norm) - math.log2(b.digest.norm))
        return factor if max(factor, 1 / factor) >= _LEAST_LOSS_SCALE else 1.0

    def _judge(self, role: Role, sources: tuple[Tensor, Tensor], factor: float, scale: float = 0.0) -> Verdict | None:
        a, b = self._gradients_of(role, sources)
        if a and b:
            distance, upstream = distance_between(a, b, factor), self._forward.with_dtypes(a, b)
            ruling = self._rounding.of_gradient(distance.at_scale(scale), upstream)
            return Verdict(role, a, b, distance, ruling, upstream, sources=sources, factor=factor)
        present = a or b
        if present is None or self._passes.is_cut or not (present.digest.norm or present.digest.nonfinite):
            return None
        return Verdict(role, a, b, _MISSING, Ruling(True, 0.0), self._forward, sources=sources)


def _is_where_gradients_stop(output: Verdict, following: Verdict | None) -> bool:
    """Return whether an output is to blame for its missing gradient. Two kinds of output are not.

    One comes after a detach and ahead of the next weight. The other is an unused copy, which the gradient goes around.
    """
    is_tracked = all(each.entry.is_tracked for each in output.subjects)
    return bool(output.weights) or (is_tracked and (following is None or following.ruling.differs))


def gradient_name(name: str) -> str:
    """Return `fc@2.grad` for a layer's second call, and `cell.grad#2` for the second turn of a graph's loop."""
    layer, call = split_call(name)
    called, mark, turn = call.partition("#")
    return f"{layer}{called}.grad{mark}{turn}"
