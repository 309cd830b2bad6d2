"""A classifier that starts far above the log of its classes, because an input or a layer's weights are too large.

The loss alone cannot tell, since it may be a sum, or be weighted. So the scores must be as far off as the loss is.
"""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...schema.catalog import STEP_START, Catalog, is_frameworks, library_line, user_line
from ...schema.control import Breakpoint
from ...schema.health import Examined, Finding, HealthSample, WeightHealth
from ..program import Program
from ..timeline import is_known
from ..values import Value

_LAST_STEP = 1  # The first sample lacks the weights that its step makes, and scores that are costly to get.
_FACTOR_FOR_INPUTS, _FACTOR_FOR_WEIGHTS, _FACTOR_IF_TRAINED = 2, 3, 20  # Of log C + 1.
_CLIPPED_LOSS = 14  # Keras clips probabilities at 1e-7, so its loss gets little higher.
_LARGE_INPUT, _LARGE_OUTPUT, _LARGE_GAIN = 10, 2, 3
_ROWS, _SIDE, _MATRICES = 32, 128, 16
_SCALING_LAYER = re.compile("Norm|Rescaling")
_PLAIN_LAYER = re.compile(r"(Lazy)?(Linear|Dense|Conv(\d[dD])?)")


class _Scores(NamedTuple):
    classes: int
    loss: float  # The cross-entropy with labels that are drawn at random.
    confidence: float  # The mean of each example's highest probability.


class _Gain(NamedTuple):
    """A matrix or a kernel, which multiplies the scale of its input by about `gain`."""

    gain: float
    fan_in: int
    weight: WeightHealth
    is_plain: bool


class FirstLoss:
    """Gathers the evidence in a run's first samples. A loss that is high for no known cause is no finding."""

    def __init__(self, program: Program) -> None:
        self.examined = Examined("first_loss", "not_applicable", "no first loss was seen")
        self.wants_scores = False
        self._program, self._catalog = program, program.publisher.catalog
        self._is_open = True
        self._is_trained = False
        self._scores: _Scores | None = None
        self._input: tuple[float, str, str] | None = None  # The largest input's scale, name and range.
        self._gains: list[_Gain] = []

    def weights_loaded(self) -> None:
        self._is_trained = True

    def input(self, name: str, value: Value) -> None:
        if self._is_open and ("float" in value.dtype or value.dtype == "uint8"):
            scale = value.norm() / math.sqrt(math.prod(value.shape))
            if (self._input[0] if self._input else _LARGE_INPUT) < scale < math.inf and (summary := value.summary()):
                self._input = scale, name, f"from {summary.min:.4g} to {summary.max:.4g}"

    def scores(self, kind: str, value: Value) -> None:
        """Keep those with the most classes. A square matrix holds a batch's similarities, which have a temperature."""
        shape, is_binary = value.shape, kind in ("sigmoid", "binary_logits")
        if not (self._is_open and shape and all(shape)) or (kind == "sigmoid" and shape[1:] not in ((), (1,))):
            return
        classes = 2 if is_binary else shape[-1]
        if classes > (self._scores.classes if self._scores else 1) and shape != (classes, classes):
            for axis in range(len(shape) - (not is_binary)):
                value = value.every(math.ceil(shape[axis] / (_ROWS ** (1 / max(1, len(shape) - 1)))), axis)
            self._scores = _measured(kind, np.asarray(value.numpy(), np.float32))

    def sample_ended(self, sample: HealthSample, copies: Mapping[str, tuple[tuple[int, ...], Value]]) -> None:
        """`copies` has each weight's shape, and some or all of its elements from before the update."""
        updates = self._program.timeline.latest
        # While only the Health view is open no loss is read, and the scores alone must tell.
        loss = updates[0][1] if updates else self._scores.loss if self._scores else None
        if self._is_open and sample.step <= _LAST_STEP and is_known(loss):
            is_high = loss > _bar(_FACTOR_FOR_INPUTS, 2)
            if is_high and not self._gains:
                self._gains = _gains(sample, {name: shape for name, (shape, _) in copies.items()}, self._catalog)
                matrices = [copy for shape, copy in copies.values() if len(shape) >= 2]
                self._is_trained |= any(map(_has_structure, matrices[:: len(matrices) // _MATRICES + 1]))
            self._judge(sample, loss, is_high)
        is_settled = self.examined.outcome in ("found", "passed") or sample.step >= _LAST_STEP
        self._is_open &= not is_settled
        self.wants_scores = self._is_open and self._scores is None

    def _judge(self, sample: HealthSample, loss: float, is_high: bool) -> None:
        scores = self._scores
        if scores is None:
            text = "no classifier's scores were seen" if is_high else f"it is only {loss:.3g}"
            self.examined = Examined("first_loss", "not_applicable" if is_high else "passed", text)
            return
        classes, bar = scores.classes, _bar(_FACTOR_FOR_INPUTS, scores.classes)
        about = "" if self._program.timeline.latest else "about "
        text = f"{about}{loss:.3g}, where a guess among {classes:,} classes gives {math.log(classes):.3g}"
        is_off = min(loss, scores.loss) > bar or (loss > _CLIPPED_LOSS and scores.loss > bar)
        if is_off and (cause := self._large_weight(sample, scores) or self._large_input(sample, scores)):
            name, why, remedy = cause
            infos = [info for each in (name, "loss") if (info := self._catalog.tensors.get(each))]
            line = next(filter(None, (user_line(each.stack) for each in infos)), None)
            sure = f"The model is {scores.confidence:.0%} sure of its answers, because {why}."
            point = Breakpoint(name if self._catalog.kind_of(name) in ("input", "activation") else STEP_START)
            finding = Finding("first_loss", name, f"The first loss is {text}. {sure}", 0, line, point, remedy=remedy)
            self._program.findings.add(finding)
            self.examined = Examined("first_loss", "found")
        elif is_off:
            self.examined = Examined(
                "first_loss", "not_examined", f"it is {loss:.3g}, but no input or new layer is to blame"
            )
        else:
            if scores.loss <= bar and not math.isclose(loss, scores.loss, rel_tol=0.5):  # It is a sum, or a policy's.
                text = f"the first scores for {classes:,} classes are not extreme"
            self.examined = Examined("first_loss", "passed", text)

    def _large_weight(self, sample: HealthSample, scores: _Scores) -> tuple[str, str, str] | None:
        """Blame a plain layer. Any other may normalize its weight or look rows up in it, unless most are alike."""
        large = [each for each in self._gains if each.gain > _LARGE_GAIN]
        if 2 * len(large) <= len(self._gains) or (len(large) == 1 and sample.layers):
            large = [each for each in large if each.is_plain]
        if self._is_trained or not large or scores.loss < _bar(_FACTOR_FOR_WEIGHTS, scores.classes):
            return None
        gain, fan_in, weight, _ = max(large, key=lambda each: each.gain)
        more = f". It is the worst of {len(large):,} weights that are too large" if len(large) > 1 else ""
        why = (
            f"{weight.name} has a scale of {weight.rms:.2g} for {fan_in:,} inputs, "
            f"and so multiplies their scale by {gain:.0f}{more}"
        )
        remedy = f"Initialize it with a standard deviation of about 1 / sqrt({fan_in}) = {fan_in**-0.5:.2g}."
        return weight.layer if weight.layer in self._catalog.tensors else weight.name, why, remedy

    def _large_input(self, sample: HealthSample, scores: _Scores) -> tuple[str, str, str] | None:
        """Blame an input, unless the model scales it down. A trained model may be used to it, and merely be wrong."""
        is_carried = len(sample.layers) < 3 or any(each.scale > _LARGE_OUTPUT for each in sample.layers[:-2])
        types = (info.op for each in sample.layers if (info := self._catalog.tensors.get(each.name)))
        is_carried &= not any(map(_SCALING_LAYER.search, types))
        is_excused = self._is_trained and scores.loss < _bar(_FACTOR_IF_TRAINED, scores.classes)
        if not (self._input and is_carried) or is_excused:
            return None
        scale, name, span = self._input
        why = f"{name} ranges {span}, with a root mean square of {scale:.3g}"
        return name, why, "Scale the input to about 1: divide pixels by 255, or standardize each feature."


def _bar(factor: float, classes: int) -> float:
    return factor * (math.log(classes) + 1)


@np.errstate(all="ignore")
def _measured(kind: str, scores: np.ndarray) -> _Scores:
    if kind == "binary_logits":
        scores = np.stack([scores, np.zeros_like(scores)], -1)
    elif kind == "sigmoid":
        scores = np.log(np.stack([scores, 1 - scores], -1).clip(1e-7))
    elif kind == "softmax":
        scores = np.log(scores.clip(1e-30))
    logs = scores - scores.max(-1, keepdims=True)
    logs -= np.log(np.exp(logs).sum(-1, keepdims=True))
    finite = logs[np.isfinite(logs)]  # -Inf masks a class.
    return _Scores(logs.shape[-1], -float(finite.sum() / finite.size), float(np.exp(logs.max(-1)).mean()))


def _gains(sample: HealthSample, shapes: Mapping[str, tuple[int, ...]], catalog: Catalog) -> list[_Gain]:
    """Leave out embeddings, a head that is tied to one, and a library's model: many a good language model starts so."""
    layers = {name: each for name, each in catalog.tensors.items() if each.kind == "activation"}
    tables = {name for name, each in layers.items() if "Embed" in each.op}
    may_be_tied = not tables <= {each.layer for each in sample.weights}  # Its weight then goes by the head's name.
    found = []
    for each in sample.weights:
        layer, info = layers.get(each.layer), catalog.tensors.get(each.name)
        is_table = each.layer in tables or (may_be_tied and math.isclose(each.rms, 1, rel_tol=0.1))
        caller = library_line(layer.stack) if layer else None
        if each.rank >= 2 and not (is_table or (caller and not is_frameworks(caller))):
            is_out_first = layer and not (info and info.layout == "kernel_out_last")
            fan_in = each.size // shapes[each.name][0 if is_out_first else -1]
            found.append(_Gain(each.rms * fan_in**0.5, fan_in, each, bool(layer and _PLAIN_LAYER.fullmatch(layer.op))))
    return found


def _has_structure(weight: Value) -> bool:
    """Return whether it has been trained: the largest singular value of random numbers follows from their spread."""
    for axis, length in enumerate(weight.shape):
        weight = weight.every(math.ceil(length / _SIDE), axis)
    array = np.asarray(weight.numpy(), np.float64)
    block = array.reshape((len(array), -1) if len(array) > array.shape[-1] else (-1, array.shape[-1]))[:_SIDE, :_SIDE]
    limit = 1.25 * block.std() * sum(map(math.sqrt, block.shape))
    return bool(0 < limit < math.inf and np.linalg.norm(block - block.mean(), 2) > limit)
