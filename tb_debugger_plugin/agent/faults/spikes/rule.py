"""The rule that tells a spike or a divergence from healthy training, by each step's loss and gradient norm.

docs/reference/spikes.md states the rule. Steps are summarised in blocks and the limits are worked out when a block
ends, so an ordinary step costs a few comparisons. Every limit is a multiple of something that the run has shown,
which makes the rule indifferent to the scale of the loss.
"""

from collections import deque
from math import inf
from statistics import median_low
from typing import Literal, NamedTuple

from .stretches import Block, Stretch
from .untrained import FIRST_STEPS, LEAST_FACTOR, Untrained

# The history. All lengths are in updates.
OPENING = 20  # The first block, which is the least that any step is compared with.
SHORTEST_BLOCK, LONGEST_BLOCK = 10, 100
LATELY = 1000  # "Lately" is the latter half of the run, up to this length.
BLOCKS = 2 * LATELY // LONGEST_BLOCK + 4
LONG_GAP = 200  # After this many unseen steps, the history no longer describes the run.
STEADY_NOISE = 3.0  # Noise is a block's highest value over its median. Up to this, a measure is steady.
JUMP_FACTOR = 4.0  # A value this far above those just before it has jumped. Any other has climbed.

# A sudden spike is a multiple of the highest value lately. The multiple grows with the noise, up to a cap.
LOSS_FACTOR, NORM_FACTOR, LARGEST_FACTOR = 5.0, 20.0, 200.0
# It is also a multiple of the run's peak, since a hard batch can cost what any batch cost the untrained model.
PEAK_FACTOR, NOISY_PEAK_FACTOR, NOISE_PER_PEAK = 3.0, 20.0, 4.0
# A young run may not have shown all of its tasks yet.
YOUNG, YOUNG_PEAK_FACTOR = 80, 150.0
# A steady run has no hard batches, so there a huge jump counts even below the peak, unless it is next to nothing.
HUGE_FACTOR, NEGLIGIBLE = 300.0, 0.01

# A gradual spike is a streak of losses at a multiple of the highest loss in the stretch before "lately".
STREAK = 4
CLIMB_FACTOR = 8.0
UNSETTLED_CLIMB_FACTOR, UNSETTLED_PEAK_FACTOR = 30.0, 10.0
SETTLED = 1.25  # A loss above this multiple of its opening level is still rising, and has not settled.
# A run that diverges early never settles, so it is also compared with how it began.
UNTRAINED_FACTOR, UNTRAINED_NORM_FACTOR = 20.0, 3.0
# A slow climb lifts that stretch along with it, so a run that has learnt is also compared with its best one.
LEARNT, VERY_STEADY_NOISE = 0.8, 1.5  # Its highest loss is at most this share of the peak, with at most this noise.
RELAPSE_FACTOR, RELAPSE_PEAK_FACTOR = 3.0, 2.0
NEAR_FACTOR = 1.5  # A streak that begins straight from this near the best stretch's highest loss is another task's.

# The aftermath of a spike ends after a few calm steps, or once a stretch of it is hardly lower than the one before.
CALM_STEPS, CALM_FACTOR, STILL_FALLING = 8, 2.0, 0.75
OUTLIER_FACTOR = 10.0  # A value so far above a new level is no part of it.


class Spike(NamedTuple):
    """A step that is far outside what its run has shown."""

    shape: Literal["sudden", "gradual"]
    measure: Literal["loss", "gradient_norm"]  # What set it off, which is the loss if both did.
    value: float  # That measure now.
    usual: float  # Its typical level before.
    highest: float  # The most that it had shown lately (sudden), or where it had settled at most (gradual).
    since: int  # The step at which it left its usual range, which is the present one for a sudden spike.


class Fall(NamedTuple):
    """A loss that is back at its untrained level. What the rule cannot see may excuse it."""

    spike: Spike
    rows: float  # In a batch with fewer rows, one hard example may have done this.


def _start_of_lately(age: int) -> int:
    return max(age // 2, age - LATELY)


class _History:
    """What one measure has shown, and the limit above which its next value is a sudden spike."""

    def __init__(self, measure: Literal["loss", "gradient_norm"], factor: float, sensitivity: float) -> None:
        self._measure, self._factor, self._sensitivity = measure, factor, sensitivity
        self._peak = -inf
        self.forget()

    def forget(self) -> None:
        """Start afresh, but for the peak, which still tells what is negligible in this run."""
        self._blocks: deque[Block] = deque(maxlen=BLOCKS)
        self._block_length = OPENING
        self._summarised = 0
        self.values: list[float] = []  # These are not in a block yet.
        self.lately: Stretch | None = None
        self.sudden_limit = inf

    def add(self, value: float) -> None:
        values = self.values
        values.append(value)
        if len(values) >= self._block_length:
            self._end_block()

    def adopt(self, values: list[float]) -> None:
        """Take the level of these values as the usual one from now on."""
        self._blocks.clear()
        self.values = values
        self._end_block()

    def sudden(self, step: int, value: float, jump: float = JUMP_FACTOR) -> Spike | None:
        """Return the spike, unless the steps since the limit was set have led up to this value above it."""
        assert self.lately
        highest = max([self.lately.highest, *self.values])
        if highest > self.lately.highest and value <= self.lately.times(jump, highest):
            return None
        return Spike("sudden", self._measure, value, self.lately.usual, highest, step)

    def set_sensitivity(self, sensitivity: float) -> None:
        if self.lately:
            self.sudden_limit = self._rescaled(self.sudden_limit, self.lately.highest, sensitivity)
        self._sensitivity = sensitivity

    def _rescaled(self, limit: float, highest: float, sensitivity: float) -> float:
        return highest + (limit - highest) * self._sensitivity / sensitivity if limit < inf else inf

    def _end_block(self) -> None:
        values, self.values = sorted(self.values), []
        self._summarised = age = self._summarised + len(values)
        self._peak = max(self._peak, values[-1])
        self._blocks.append(Block(age, values[0], values[(len(values) - 1) // 2], values[-1], self._peak))
        self._block_length = min(max(age // 10, SHORTEST_BLOCK), LONGEST_BLOCK)

        start = _start_of_lately(age)
        self.lately = lately = Stretch([block for block in self._blocks if block.end > start])
        times, noise, highest, peak = lately.times, lately.noise, lately.highest, lately.peak
        floor = times(min(max(noise / NOISE_PER_PEAK, PEAK_FACTOR), NOISY_PEAK_FACTOR), peak)
        if age < YOUNG:
            floor = times(YOUNG_PEAK_FACTOR, peak)
        elif noise <= STEADY_NOISE:
            floor = min(floor, max(times(HUGE_FACTOR, highest), times(NEGLIGIBLE, peak)))
        limit = max(times(min(self._factor * noise, LARGEST_FACTOR), highest), floor)
        self.sudden_limit = self._with_sensitivity(limit, highest)

    def _with_sensitivity(self, limit: float, highest: float) -> float:
        # A measure that has only ever been 0 has no scale yet, and gets no limit.
        return highest + (limit - highest) / self._sensitivity if limit > highest else inf


class _Best:
    """The very steady stretch in which the loss was lowest, and how the loss has left its range."""

    def __init__(self) -> None:
        self.limit = self._usual = self.highest = inf
        self._away_since: int | None = None
        self._has_climbed = False  # The loss before the streak was on its way up already.
        self._streak = 0

    def consider(self, stretch: Stretch, limit: float) -> None:
        has_learnt = stretch.lowest > 0 and stretch.highest <= LEARNT * stretch.peak
        if has_learnt and stretch.noise <= VERY_STEADY_NOISE and stretch.highest < self.highest:
            self.limit, self._usual, self.highest = limit, stretch.usual, stretch.highest

    def follow(self, step: int, loss: float) -> None:
        if loss <= self.highest:
            self._away_since = None
        elif self._away_since is None:
            self._away_since = step
        if loss <= self.limit:
            self._streak, self._has_climbed = 0, loss > NEAR_FACTOR * self.highest
        elif (streak := self._streak + 1) < STREAK:
            self._streak = streak
        else:  # The run has a costlier task, which may come back.
            self.limit = inf

    def relapse(self, loss: float) -> Spike | None:
        """Return the spike, if this loss above the limit completes a streak."""
        if self._away_since is None or not self._has_climbed or self._streak + 1 < STREAK:
            return None
        return Spike("gradual", "loss", loss, self._usual, self.highest, self._away_since)


class _LossHistory(_History):
    """A history that also knows where the loss had settled, and above which limit a streak is a gradual spike."""

    def __init__(self, norms: _History, sensitivity: float) -> None:
        self._norms, self._untrained = norms, Untrained()
        super().__init__("loss", LOSS_FACTOR, sensitivity)

    def forget(self) -> None:
        super().forget()
        self.first_step: int | None = None  # It is set during the opening, if that began with the run itself.
        self._opening_level = 0.0  # It stays 0 if the opening gave the loss no scale.
        self._early_limit = inf  # A multiple of the untrained model's loss, if the opening showed that.
        self.gradual_limit = self.settled_highest = inf
        self._settled_usual = 0.0
        self.best = _Best()
        self._turn, self._turn_age = -inf, 0  # The last jump that was no spike, and so another task's turn.
        self.away_since: int | None = None  # The step since which every loss has been above the settled ones.
        self._streak: list[float] = []  # The latest consecutive losses above the gradual limit.
        self._untrained.forget()
        self.fall_limit = inf  # No loss up to this is back at the untrained level.
        self.fallen = 0  # So many of the latest losses were above that.
        self._fallen_since = 0

    def adopt(self, values: list[float]) -> None:
        self._early_limit, self.best = inf, _Best()
        self._untrained.forget()
        super().adopt(values)

    def set_sensitivity(self, sensitivity: float) -> None:
        self.gradual_limit = self._rescaled(self.gradual_limit, self.settled_highest, sensitivity)
        self.best.limit = self._rescaled(self.best.limit, self.best.highest, sensitivity)
        super().set_sensitivity(sensitivity)
        self._set_fall_limit()

    def rise(self, step: int, loss: float) -> None:
        """Follow a loss that is above the settled ones, before it is added."""
        if self.away_since is None:
            self.away_since, self._streak = step, []
            if self.lately and loss > self.lately.times(JUMP_FACTOR, self.lately.highest):
                self._turn, self._turn_age = loss, self._summarised + len(self.values)
                self._early_limit = max(self._early_limit, CLIMB_FACTOR * loss)
                self._set_gradual_limit()
        self._streak = [*self._streak, loss][1 - STREAK :] if loss > self.gradual_limit else []

    def gradual(self, loss: float) -> Spike | None:
        """Return the spike, if this loss above the gradual limit completes a streak."""
        if self.away_since is None or len(self._streak) + 1 < STREAK:
            return None
        if median_low([*self._streak, loss]) <= self.gradual_limit:  # The limit has risen since the streak began.
            return None
        return Spike("gradual", "loss", loss, self._settled_usual, self.settled_highest, self.away_since)

    def fall(self, step: int, loss: float) -> Fall | None:
        """Return the fall, if this loss above the fall limit has jumped there or completes a streak."""
        limit, _ = self._untrained_limit(is_climb=False)
        if loss > limit and (spike := self.sudden(step, loss, LEAST_FACTOR)):
            return Fall(spike, self._untrained.hardest_example() / (loss * self._sensitivity))
        if self.fallen + 1 < STREAK:
            return None
        _, before = self._untrained_limit(is_climb=True)
        return Fall(Spike("gradual", "loss", loss, before.usual, before.highest, self._fallen_since), 0)

    def follow_fall(self, step: int, loss: float) -> None:
        """Follow a loss above the fall limit that was no spike, before it is added."""
        if self.fall(step, loss):
            self._untrained.excuse(loss)
            self._set_fall_limit()
            self.fallen = 0
        else:
            self.fallen, self._fallen_since = self.fallen + 1, self._fallen_since if self.fallen else step

    def _untrained_limit(self, is_climb: bool) -> tuple[float, Stretch]:
        limit, stretch = self._untrained.limit(is_climb)
        return self._with_sensitivity(limit, stretch.highest), stretch

    def _set_fall_limit(self) -> None:
        self.fall_limit = self._untrained_limit(is_climb=True)[0] if self.lately else inf

    def _end_block(self) -> None:
        self._untrained.note(self.values)
        super()._end_block()
        assert self.lately
        self._untrained.consider(Stretch(list(self._blocks)[-2:]), self.lately, self._summarised < YOUNG)
        self._set_fall_limit()
        if self._summarised == OPENING and (opening := self.lately):
            norm = self._norms.lately.usual if self._norms.lately else 0.0
            # A loss smaller than its gradient norm may be near 0 by chance, as a WGAN's or a Q-network's is at first.
            if opening.lowest > 0 and opening.usual >= norm:
                self._opening_level = opening.usual
                if self.first_step is not None and opening.noise <= STEADY_NOISE:
                    self._early_limit = UNTRAINED_FACTOR * opening.usual
        self.first_step = None
        self._set_gradual_limit()

    def _set_gradual_limit(self) -> None:
        end = _start_of_lately(self._summarised)
        start = _start_of_lately(end)
        before = Stretch([block for block in self._blocks if start < block.end <= end] or [self._blocks[0]])
        highest = max(before.highest, self._turn if self._turn_age >= before.end else -inf)
        # The losses of a GAN's generator or of a value function rise for long, and some have no natural zero.
        has_settled = before.lowest > 0 and before.usual <= SETTLED * self._opening_level
        if has_settled and before.noise <= STEADY_NOISE:
            limit = max(before.times(CLIMB_FACTOR, highest), before.times(PEAK_FACTOR, before.peak))
        else:
            limit = max(before.times(UNSETTLED_CLIMB_FACTOR, highest), before.times(UNSETTLED_PEAK_FACTOR, before.peak))
        if self._summarised < LATELY and before.lowest > 0:  # Given longer, a healthy loss may grow that much too.
            limit = min(limit, max(self._early_limit, CALM_FACTOR * highest))
        self._settled_usual, self.settled_highest = before.usual, highest
        self.gradual_limit = self._with_sensitivity(limit, highest)
        relapse_limit = max(RELAPSE_FACTOR * before.highest, RELAPSE_PEAK_FACTOR * before.peak)
        self.best.consider(before, self._with_sensitivity(relapse_limit, before.highest))


class _Aftermath:
    """One measure's values since a spike was applied. They stay out of its history, or they would hide the next one."""

    def __init__(self, history: _History, highest: float | None = None) -> None:
        self._history = history
        lately = history.lately
        if highest is None:
            highest = lately.highest if lately else inf
        self._zero = lately.zero if lately else 0.0
        self._calm_limit = self._zero + CALM_FACTOR * (highest - self._zero)
        self._calm_steps = self._missing_steps = 0
        self._values: list[float] = []
        self._level = inf

    def add(self, value: float | None) -> bool:
        """Return whether the aftermath is over, because the measure is calm or absent, or has found a new level."""
        if value is None:
            self._missing_steps += 1
            return self._missing_steps >= CALM_STEPS
        self._missing_steps = 0
        self._calm_steps = self._calm_steps + 1 if value <= self._calm_limit else 0
        if self._calm_steps >= CALM_STEPS:
            return True
        self._values.append(value)
        if len(self._values) == OPENING:
            before, self._level = self._level, median_low(self._values) - self._zero
            if self._level >= STILL_FALLING * before or self._level <= 0:
                self._history.adopt(self._values)
                return True
            self._values = []
        return False


class SpikeRule:
    """Judges the updates of one optimizer against those that it has applied.

    A sensitivity of 2 fires on half the excess over the highest usual value, and one of 0.5 needs twice the excess.
    Either number of a step may be None, and is then left out.
    """

    def __init__(self, sensitivity: float = 1.0) -> None:
        if not sensitivity > 0:
            raise ValueError(f"The spike sensitivity must be a positive number, not {sensitivity}.")
        self.sensitivity = sensitivity
        self._norms = _History("gradient_norm", NORM_FACTOR, sensitivity)
        self._losses = _LossHistory(self._norms, sensitivity)
        self._stale_after = -inf  # The history is too old for any later step than this.
        self._aftermaths: dict[_History, _Aftermath] = {}

    def set_sensitivity(self, sensitivity: float) -> None:
        """Move the limits at once, and keep the history."""
        self.sensitivity = sensitivity
        self._norms.set_sensitivity(sensitivity)
        self._losses.set_sensitivity(sensitivity)

    def why_blind(self, step: int, loss: float | None) -> str:
        """Return why no jump of this update's loss, however high, would be a spike. It is empty if one would."""
        if loss is None:
            return "the loss was not known"
        if step <= self._stale_after and self._aftermaths:
            return "just after a spike"
        return "too little history" if step > self._stale_after or self._losses.sudden_limit == inf else ""

    def judge(self, step: int, loss: float | None, norm: float | None) -> Spike | None:
        """Return whether an update that is about to be applied is a spike. The rule learns nothing from its numbers."""
        if step > self._stale_after:
            return None
        self._stale_after = step + LONG_GAP  # A long row of skipped updates is no gap.
        if self._aftermaths:
            return None
        if loss is not None:
            losses = self._losses
            if loss > losses.sudden_limit and (spike := losses.sudden(step, loss)):
                return spike
            if loss > losses.gradual_limit and (spike := losses.gradual(loss)):
                return spike
            if loss > losses.best.limit and (spike := losses.best.relapse(loss)):
                return spike
            if losses.first_step is not None and (spike := self._judge_opening(losses.first_step, loss)):
                return spike
        if norm is not None and norm > self._norms.sudden_limit:
            return self._norms.sudden(step, norm)
        return None

    def fall(self, step: int, loss: float | None) -> Fall | None:
        """Return whether a loss that `judge` has passed is back at its untrained level. It learns nothing either."""
        if loss is None or loss <= self._losses.fall_limit or step > self._stale_after or self._aftermaths:
            return None
        return self._losses.fall(step, loss)

    def accept(self, step: int, loss: float | None, norm: float | None, spike: Spike | None) -> None:
        """Learn from an update that was applied. `spike` is what was said of it."""
        if step > self._stale_after:
            self._start(step)
        if spike:
            self._start_aftermath(spike)
        elif self._aftermaths:
            for history, value in (self._norms, norm), (self._losses, loss):
                if history in self._aftermaths and self._aftermaths[history].add(value):
                    del self._aftermaths[history]
        else:
            if norm is not None:
                self._norms.add(norm)
            if loss is not None:
                losses = self._losses
                if loss > losses.settled_highest:
                    losses.rise(step, loss)
                else:
                    losses.away_since = None
                if loss > losses.fall_limit:
                    losses.follow_fall(step, loss)
                else:
                    losses.fallen = 0
                losses.best.follow(step, loss)
                losses.add(loss)

    def adopt(self, updates: list[tuple[float | None, float | None]]) -> None:
        """Take the level of these losses and norms as the usual one, but for any that stand far above the rest."""
        self._losses.away_since = None
        for history, place in (self._norms, 1), (self._losses, 0):
            if values := [value for each in updates if (value := each[place]) is not None]:
                usual = median_low(values)
                history.adopt([each for each in values if each <= usual + OUTLIER_FACTOR * abs(usual)])

    def _start(self, step: int) -> None:
        self._stale_after = step + LONG_GAP
        self._losses.forget()
        self._norms.forget()
        # Only an untrained model's first losses say much. In the middle of a run they may be those of easy batches.
        self._losses.first_step = step if step < FIRST_STEPS else None
        self._aftermaths = {}

    def _judge_opening(self, first_step: int, loss: float) -> Spike | None:
        """Find a run that blew up in its first updates and has not come back by the opening's last step."""
        losses, norms = self._losses.values, self._norms.values
        if len(losses) != OPENING - 1 or losses[0] <= 0:
            return None
        first, later = losses[0], [*losses[FIRST_STEPS:], loss]
        if min(later) <= first + first * (UNTRAINED_FACTOR - 1) / self.sensitivity:
            return None
        # A loss without a natural zero may start near 0 by chance, but then its gradient does not.
        if not norms or median_low(norms) <= UNTRAINED_NORM_FACTOR * norms[0]:
            return None
        return Spike("gradual", "loss", loss, first, first, first_step + 1)

    def _start_aftermath(self, spike: Spike) -> None:
        losses, norms = self._losses, self._norms
        losses.first_step = losses.away_since = None
        losses.fallen = 0
        # A climb has already entered the history, so its end is told by where the loss had settled.
        highest = spike.highest if spike.measure == "loss" else None
        self._aftermaths = {losses: _Aftermath(losses, highest), norms: _Aftermath(norms)}
