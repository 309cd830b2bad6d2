"""The kind of difference that a verdict shows, and what points to its cause."""

import math
import os
import re
from collections.abc import Iterator

import numpy as np

from .facts import facts_of
from .judging import Judgement
from .result import Cause
from .rounding import epsilon_of, is_half_precision
from .tensors import Tensor, are_sampled_alike
from .verdicts import Verdict
from .weights import changes_of

_RANDOM_LAYER = re.compile("drop|noise|random|stochastic|sampling", re.IGNORECASE)
_RANDOM_KEY = re.compile(r"(^|[./_])(key|rng|seed)s?($|[./_])", re.IGNORECASE)
_CANCELLED = 1e-3
_PARALLEL = 0.98  # Two tensors with this cosine differ by one factor.


class Explanation:
    """The cause of one verdict, with its sentence and its hints. Making it does the work."""

    def __init__(self, judgement: Judgement, verdict: Verdict) -> None:
        self._judgement, self._verdict = judgement, verdict
        self._a, self._b = verdict.subjects
        self._steps = judgement.steps[verdict.step]
        self._hints: list[str] = []
        self.cause, self.sentence = self._explain()
        self.facts = (*self._hints, *facts_of(verdict))

    def _explain(self) -> tuple[Cause, str]:
        verdict = self._verdict
        if verdict.role in ("weight", "buffer"):
            return self._of_starting_weights()
        if verdict.is_data:
            return self._of_data()
        if verdict.role in ("output_gradient", "weight_gradient"):
            return self._of_gradient()
        if verdict.role == "updated_weight":
            self._hints += self._hints_on_update()
            return "update", "The update differs."
        if verdict.role == "updated_buffer":
            return "computation", "This layer computes something else for its buffer, as with another momentum."
        return self._of_forward()

    def _of_starting_weights(self) -> tuple[Cause, str]:
        verdict, a, b = self._verdict, self._a, self._b
        weights = [each for each in self._judgement.verdicts if (each.role, each.step) == (verdict.role, verdict.step)]
        differing = sum(each.ruling.differs for each in weights)
        self._hints.append(f"{differing:,} of {len(weights):,} {verdict.role}s differ.")
        if verdict.step:
            return "starting-weights", "This step has other starting weights: the script changed them after the update."
        if self._steps[0].number and self._steps[1].number:
            self._hints.append("The runs had parted before the recordings begin. Record earlier steps to see where.")
        elif self._has_same_numbers():
            self._hints.append("Both have the same numbers in another order, as a transposed kernel has.")
        elif 1 < verdict.distance.error < 2 and b.digest.norm / 2 < a.digest.norm < 2 * b.digest.norm:
            self._hints.append("They are unrelated but of the same scale, as from another seed.")
        return "starting-weights", "The runs have other starting weights."

    def _of_data(self) -> tuple[Cause, str]:
        a = self._a
        if a.digest.dtype == "uint32" and (a.shape == (2,) or _RANDOM_KEY.search(a.name)):
            return "random-draw", "This is another random draw: the step was given another random key."
        if self._has_same_numbers():
            self._hints.append("Both have the same numbers in another order, as after a shuffle.")
        return "data", "The runs were given other data."

    def _has_same_numbers(self) -> bool:
        a, b = self._a.digest, self._b.digest
        is_alike = a.norm > 0 and a.largest == b.largest and math.isfinite(self._verdict.distance.error)
        if not (is_alike and math.isclose(a.norm, b.norm, rel_tol=1e-12)):
            return False
        first, second = (np.sort(each.numbers().sample) for each in (self._a, self._b))
        return not self._a.is_whole or np.array_equal(first, second)

    def _of_forward(self) -> tuple[Cause, str]:
        verdict, a, b = self._verdict, self._a, self._b
        is_ahead = verdict.role == "input" or bool(verdict.given and verdict.given.differs)
        subject = "The code ahead of this layer" if is_ahead else "This layer"
        if verdict.role == "loss" or a.entry.op == "watch":
            subject = "The code that leads to this loss" if verdict.role == "loss" else "The code ahead of this watch"
        if subject != "This layer" or a.entry.is_container:
            self._note_what_came_before()
            if verdict.role == "loss" and all(each.role != "labels" for each in self._earlier_in_pass()):
                self._hints.append("No labels were compared, so it may instead be the labels that differ.")
        elif a.entry.op != b.entry.op:
            self._hints.append(f"It is a {a.entry.op} in A and a {b.entry.op} in B.")
        if self._is_another_draw(*((a.given, b.given) if is_ahead and a.given and b.given else (a, b))):
            where = "" if subject == "This layer" else f", in {subject[0].lower()}{subject[1:]}"
            return "random-draw", f"This is another random draw{where}."
        if a.entry.op == b.entry.op and (dtype := self._coarser_dtype()):
            self._hints.append("Subtracting numbers that are nearly equal does that, and so does an overflow.")
            return "precision", f"{subject} computes something else in {dtype}: it loses precision."
        if a.given and b.given and verdict.upstream.error and not is_ahead:
            share = max(a.root_mean_square, b.root_mean_square) / (a.given.root_mean_square or 1)
            if share < _CANCELLED:
                self._hints.append(f"Its output is only {share:.2g} of its input's size, so it may be all rounding.")
        return "computation", f"{subject} computes something else."

    def _note_what_came_before(self) -> None:
        agreed = [each for each in self._earlier_in_pass() if each.role in ("input", "output")]
        if agreed:
            self._hints.append(f"The last tensor that agreed is {_placed(agreed[-1].subjects[1])}.")
        for run, side in (("A", 0), ("B", 1)):
            ahead = self._verdict.sources and self._verdict.sources[side]
            if ahead and ahead.entry.role == "output" and all(ahead is not each.subjects[side] for each in agreed):
                self._hints.append(f"Only {run} has the layer {_placed(ahead)}, just ahead of it.")

    def _earlier_in_pass(self) -> list[Verdict]:
        verdict, verdicts = self._verdict, self._judgement.verdicts
        earlier = verdicts[: next(at for at, each in enumerate(verdicts) if each is verdict)]
        return [each for each in earlier if (each.step, each.part) == (verdict.step, verdict.part)]

    def _is_another_draw(self, a: Tensor, b: Tensor) -> bool:
        """Return whether the draws differ. PyTorch's generators tell; elsewhere the layer's type or a mask of zeros."""
        if sources := self._verdict.sources:
            pairs = zip(sources, (self._a, self._b), strict=True)
            drew = [ahead.entry.generator != each.entry.generator for ahead, each in pairs]
            if drew[0] != drew[1]:
                run = "A" if drew[0] else "B"
                self._hints.append(f"Only {run} draws random numbers here. Is the other in eval mode?")
            if any(drew):
                return all(drew) and sources[0].entry.generator != sources[1].entry.generator
        if not math.isfinite(self._verdict.distance.error) or not are_sampled_alike(a, b):
            return False
        first, second = a.numbers().sample, b.numbers().sample
        if not ((first == 0) & (second != 0)).any() or not ((first != 0) & (second == 0)).any():
            is_random = a is self._a and all(_RANDOM_LAYER.search(each.entry.op) for each in (a, b))
            return is_random and not any(each.given and each.given.digest == each.digest for each in (a, b))
        both = (first != 0) & (second != 0)
        closeness = max(1e-3, 2 * self._verdict.ruling.allowed)
        return bool(np.linalg.norm((first - second)[both]) < closeness * np.linalg.norm(first[both]))

    def _coarser_dtype(self) -> str:
        """Return the 16-bit or smaller dtype that only one of the runs has computed in, up to this tensor."""
        seen = [each.subjects for each in (*self._earlier_in_pass(), self._verdict) if not each.is_data]
        finer, coarser = sorted((max(run, key=epsilon_of) for run in zip(*seen, strict=True)), key=epsilon_of)
        is_coarser = epsilon_of(coarser) > epsilon_of(finer) and is_half_precision(epsilon_of(coarser))
        return coarser.digest.dtype if is_coarser else ""

    def _of_gradient(self) -> tuple[Cause, str]:
        verdict = self._verdict
        layers = [each for each in self._earlier_in_pass() if each.role == "output_gradient" and each.a and each.b]
        if layers and verdict.role == "output_gradient":
            self._hints.append(f"The last gradient that agreed is {_placed(layers[-1].subjects[1])}.")
        lacking = [not (each and (each.digest.norm or each.digest.nonfinite)) for each in (verdict.a, verdict.b)]
        if any(lacking):
            why = "Look for a detach, a stop_gradient or a no_grad from this layer on, or for frozen weights."
            if layers and verdict.role == "weight_gradient":
                why = "The weight may be frozen or detached, or the optimizer was not given it."
            self._hints.insert(0, why)
            return "missing-gradient", f"A gradient is missing in {'A' if lacking[0] else 'B'}."
        if (factor := self._factor()) is not None:
            advice = "Look at clipping, at zero_grad, and at how the loss is scaled or accumulated."
            self._hints.append(f"B's gradient is {factor:.3g} times A's. {advice}")
        elif dtype := self._coarser_dtype():
            if verdict.distance.error == math.inf:
                self._hints.append("Under a loss scaler an overflow is expected, and that update is skipped.")
            return "precision", f"The backward pass computes something else in {dtype}: it loses precision."
        elif layers and verdict.role == "weight_gradient":
            advice = "Look at zero_grad, at clipping, and at penalties on the weight."
            self._hints.append(f"The layers' gradients agreed. {advice}")
        return "gradient", "The backward pass computes something else."

    def _factor(self) -> float | None:
        """Return the factor from A's tensor to B's, if that is all that sets them apart."""
        distance, a, b = self._verdict.distance, self._a, self._b
        is_parallel = math.isfinite(distance.error) and distance.stretch > _PARALLEL * distance.error and a.size > 1
        if not (is_parallel and are_sampled_alike(a, b)):
            return None
        first = a.numbers()
        return first.dot(b.numbers()) * self._verdict.factor / first.dot(first)

    def _hints_on_update(self) -> Iterator[str]:
        verdict, (in_a, in_b) = self._verdict, (each.recorded.optimizer_norm for each in self._steps)
        if bool(in_a) != bool(in_b):
            empty, other = "BA" if in_a else "AB"
            yield f"{empty}'s optimizer had no running averages yet, but {other}'s had. Was its state lost at a resume?"
        elif not math.isclose(in_a, in_b, rel_tol=0.01):
            yield f"The optimizers' running averages differed already: a norm of {in_a:.3g} in A, {in_b:.3g} in B."
        if (counts := [each.program_step for each in self._steps])[0] != counts[1]:
            yield f"The optimizer had counted {counts[0]:,} updates in A and {counts[1]:,} in B."
        if verdict.ruling.measure != "update" or not verdict.sources or not math.isfinite(verdict.distance.error):
            return
        (first, second), weight = changes_of((self._a, self._b), verdict.sources), verdict.sources[0].numbers()
        apart = second - first
        if not (first.norm and second.norm):
            yield f"{'B' if first.norm else 'A'} left this weight as it was."
        elif weight.size > 1 and abs(apart.dot(weight)) > _PARALLEL * apart.norm * weight.norm > 0:
            share = apart.dot(weight) / weight.dot(weight)
            run = "B" if share < 0 else "A"
            yield f"{run} shrinks the weight by a further {abs(share):.3g} of itself, as weight decay does."
        elif weight.size > 1 and abs(apart.dot(first)) > _PARALLEL * apart.norm * first.norm:
            yield f"B's update is {second.dot(first) / first.dot(first):.4g} times A's, as with another learning rate."


def _placed(tensor: Tensor) -> str:
    line = tensor.entry.line
    return f"{tensor.name} ({os.path.basename(line.file)}:{line.line})" if line else tensor.name
