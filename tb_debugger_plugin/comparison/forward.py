"""The verdicts on a forward pass: each tensor against the largest error that had come up ahead of it."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence

from .matching import Pairs, split_call
from .rounding import Rounding, Ruling, Upstream
from .steps import PassPair
from .tensors import Tensor, distance_between
from .verdicts import Agreement, Verdict, is_reordered
from .weights import Weight, Weights


class ForwardPass:
    """The judge of one pass. Ops between layers are not recorded, so any earlier tensor may go into a later one."""

    def __init__(self, passes: PassPair, pairs: Pairs, weights: Weights, rounding: Rounding, earlier: Upstream) -> None:
        """Judge the pass. `earlier` is from the pass before, whose outputs may be this one's inputs."""
        self.verdicts: list[Verdict] = []
        self.upstream = Upstream()
        self._passes, self._weights, self._rounding, self._earlier = passes, weights, rounding, earlier
        in_order = ([each for each in run if each.entry.role in ("input", "output")] for run in passes[:2])
        self._ahead = {later: ahead for run in in_order for ahead, later in itertools.pairwise(run)}
        self._owned = self._sort_weights([a for a, _ in pairs])
        self._latest: Tensor | None = None  # The latest output.
        for a, b in pairs:
            if verdict := self._judge(a, b):
                self.verdicts.append(verdict)
                self.upstream = self.upstream.with_distance(verdict.distance)
        if passes.is_merged:  # Micro-batches round in another way, even if none of their tensors could be compared.
            self.upstream = self.upstream.with_all(Upstream(self.upstream.epsilon))

    def _sort_weights(self, tensors: Sequence[Tensor]) -> dict[str, list[Weight]]:
        """Return the weights of each layer that calls no other. Any other weight counts for the whole pass."""
        outputs = (each for each in tensors if each.entry.role == "output" and not each.entry.is_container)
        layers = {split_call(each.name)[0] for each in outputs}
        owned = defaultdict(list)
        for weight in (each for each in self._weights.now.values() if each.is_judged):
            layer = weight.a.entry.layer
            while layer and layer not in layers:
                layer = re.sub(r"[./]?[^./]*$", "", layer, count=1)
            owned[layer].append(weight)
        for weight in owned.pop("", []):
            self.upstream = self.upstream.with_distance(self._weights.scaled_distance(weight)).with_dtypes(
                weight.a, weight.b
            )
        return owned

    def _judge(self, a: Tensor, b: Tensor) -> Verdict | None:
        """Return the verdict on two tensors, or None if they cannot be compared element by element."""
        role, distance = a.entry.role, distance_between(a, b)
        verdict = Verdict(role, a, b, distance, Ruling(False, 0.0))
        if a in self._ahead and b in self._ahead:
            verdict.sources = self._ahead[a], self._ahead[b]
        if role in ("input", "labels"):
            self._judge_data(verdict, a, b)
        else:
            self.upstream = verdict.upstream = self.upstream.with_dtypes(a, b)
            self._judge_loss(verdict, a) if role == "loss" else self._judge_layer(verdict, a, b)
        may_differ_in_size = role == "labels" or (self._passes.is_merged and role == "output")
        if is_reordered(a, b, distance, verdict.ruling) or (may_differ_in_size and a.size != b.size):
            return None
        return verdict

    def _judge_data(self, verdict: Verdict, a: Tensor, b: Tensor) -> None:
        is_exact = not (a.is_float or b.is_float)
        verdict.is_data = is_exact or self._latest is None or verdict.role == "labels"
        if is_exact:  # The error of two large ids that differ may be too small for float64.
            is_other = (a.digest.dtype, a.shape) == (b.digest.dtype, b.shape) and not verdict.distance.is_identical
            verdict.ruling = Ruling(is_other or verdict.distance.error > 0, 0.0)
            return
        upstream = self.upstream.with_all(self._earlier)
        verdict.upstream = (upstream._replace(epsilon=0.0) if verdict.is_data else upstream).with_dtypes(a, b)
        verdict.ruling = self._rounding.of_value(verdict.distance, verdict.upstream, a.size, is_stored=verdict.is_data)

    def _judge_loss(self, verdict: Verdict, a: Tensor) -> None:
        """Judge a loss against the outputs that it is made of, as its terms may cancel, like a policy gradient's."""
        scale = min(1.0, self._latest.root_mean_square) if self._latest and self._rounding.tolerance is None else 0.0
        verdict.ruling = self._rounding.of_value(verdict.distance.at_scale(scale), verdict.upstream, a.size)

    def _judge_layer(self, verdict: Verdict, a: Tensor, b: Tensor) -> None:
        self._latest, upstream, now = a, verdict.upstream, self._weights.now
        if a.given and b.given:
            distance, ahead = distance_between(a.given, b.given), upstream.with_dtypes(a.given, b.given)
            ruling = self._rounding.of_value(distance, ahead, a.given.size)
            if not is_reordered(a.given, b.given, distance, ruling):
                verdict.given = Agreement(distance, ruling.differs)
                upstream = upstream if ruling.differs else upstream.with_distance(distance)
        own = [*self._owned.get(split_call(a.name)[0], ()), *(now[each] for each in a.entry.weights if each in now)]
        for weight in own:
            upstream = upstream.with_distance(weight.distance).with_dtypes(weight.a, weight.b)
        if own:
            worst = max((each.distance for each in own), key=lambda each: (each.error, not each.is_identical))
            verdict.weights = Agreement(worst)
        verdict.upstream, verdict.ruling = upstream, self._rounding.of_value(verdict.distance, upstream, a.size)
        if not (a.is_float or math.isinf(verdict.distance.error)) and upstream.error:
            verdict.ruling = self._rounding.of_gradient(verdict.distance, upstream)  # An argmax, too, has kinks.
