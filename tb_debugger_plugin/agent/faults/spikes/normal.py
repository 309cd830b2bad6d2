"""A run's new normal: spikes in the data that keep coming back, and the ceilings up to which they are let through.

docs/reference/spikes.md states the rule. It is plain data, which the ranks of a job pass to each other.
"""

from statistics import median_low

from msgspec import Struct, structs

from .rule import LATELY, LOSS_FACTOR, NORM_FACTOR, Spike

# So many spikes of a like size within `LATELY` steps make a new normal. Those in a row count once.
RETURNS = 4
DOUBTFUL_RETURNS = 8  # A few rows may be corrupt examples, and so may a spike whose rows are not known.
ALIKE = 10.0  # Sizes within this factor are alike.
# So many faults in a row are a lasting change, if some of them were spikes in the data. `skip` gives up at ten.
LASTING, LASTING_SPIKES = 8, 3
RATE_FACTOR = 3.0  # A learning rate that has risen so many times may be the cause of a spike.
SHORTEST_PATIENCE, GAPS_OF_PATIENCE = 100, 10  # A new normal ends when it has been missing for so long.
_MOST_SIGHTINGS = 64


class Sighting(Struct, frozen=True):
    """A spike that was a fault, and that the data is to blame for."""

    step: int
    spike: Spike
    loss: float | None
    norm: float | None
    top_rate: float  # The highest learning rate of the run so far, or 0 if none is known.
    is_broad: bool  # Trials have shown that more than a few rows of the batch carry it.
    example: int | None = None  # If a few rows do, this tells the worst of them from other examples.
    in_a_row: int = 1  # So many faults of any kind have come since the latest healthy update.
    streak: int = 0  # The step of its streak's first sighting.

    @property
    def excess(self) -> float:
        return self.spike.value - self.spike.usual

    def is_like(self, other: "Sighting") -> bool:
        return self.spike.measure == other.spike.measure and 1 / ALIKE <= self.excess / other.excess <= ALIKE


class Level(Struct):
    """What a new normal lets through. A measure that none of its spikes had has no ceiling."""

    since: int  # The step of its first spike.
    loss: float | None
    norm: float | None
    top_rate: float
    patience: int
    last_seen: int


class NewNormal(Struct):
    """The spikes in the data that one optimizer has met lately, and the level that they have led to."""

    sightings: list[Sighting] = []
    level: Level | None = None
    announced: Level | None = None  # The user has been told of this one.

    def level_at(self, step: int) -> Level | None:
        level = self.level
        return level if level and level.since <= step <= level.last_seen + level.patience else None

    def covers(self, step: int, spike: Spike, rate: float, earlier_rate: float) -> bool:
        """Return whether a spike is within the new normal. Under a rate that has leapt since, none is taken to be."""
        level = self.level_at(step)
        if level is None or rate > RATE_FACTOR * max(level.top_rate, earlier_rate):
            return False
        ceiling = level.loss if spike.measure == "loss" else level.norm
        return ceiling is not None and spike.value <= ceiling

    def came_back(self, step: int) -> Level | None:
        """Note a spike that is let through. Return the level if it is news to the user."""
        level, told = self.level, self.announced
        assert level
        level.last_seen = step
        if told and not any(
            new and new > ALIKE * (old or 0) for new, old in [(level.loss, told.loss), (level.norm, told.norm)]
        ):
            return None
        self.announced = level
        return level

    def add(self, new: Sighting, sensitivity: float) -> None:
        """Count a spike. If it is one too many, the next ones are let through."""
        earlier = [each for each in self.sightings if new.step - LATELY <= each.step <= new.step]
        if earlier and (earlier[-1].step, earlier[-1].in_a_row) == (new.step, new.in_a_row):
            new = max(new, earlier.pop(), key=lambda each: each.excess)  # Several ranks have seen this one.
        last = earlier[-1] if earlier else None
        is_in_streak = last is not None and new.in_a_row > 1 and new.step - last.step < new.in_a_row
        new = structs.replace(new, streak=last.streak if last and is_in_streak else new.step)
        # An example that comes round with every epoch is the same mistake again, and no new kind of data.
        if new.example is not None:
            earlier = [each for each in earlier if each.example != new.example or each.streak == new.streak]
        self.sightings = sightings = [*earlier, new][-_MOST_SIGHTINGS:]

        streak, alike = [each for each in sightings if each.streak == new.streak], list(filter(new.is_like, sightings))
        broad = [each for each in alike if each.is_broad]
        # Other optimizers' faults may come in between, so this looks ahead to where its own next one would come.
        if len(streak) >= LASTING_SPIKES and 2 * new.in_a_row - streak[-2].in_a_row > LASTING:
            self._learn(_without_outliers(streak), sensitivity)
        elif _streaks(broad) >= RETURNS or _streaks(alike) >= DOUBTFUL_RETURNS:
            self._learn(alike, sensitivity)

    def _learn(self, spikes: list[Sighting], sensitivity: float) -> None:
        first, last = spikes[0], self.sightings[-1]
        losses = [_ceiling(each, "loss", each.loss, LOSS_FACTOR, sensitivity) for each in spikes]
        norms = [_ceiling(each, "gradient_norm", each.norm, NORM_FACTOR, sensitivity) for each in spikes]
        gap = (last.step - first.step) // max(1, len(spikes) - 1)
        since, patience = first.step, max(SHORTEST_PATIENCE, GAPS_OF_PATIENCE * gap)
        if old := self.level_at(last.step):
            losses, norms = [*losses, old.loss], [*norms, old.norm]
            patience = max(patience, old.patience)
        loss, norm = (max((each for each in some if each is not None), default=None) for some in (losses, norms))
        self.level = Level(since, loss, norm, last.top_rate, patience, last.step)


def _ceiling(seen: Sighting, measure: str, value: float | None, factor: float, sensitivity: float) -> float | None:
    """Return the limit that a steady run would have at this value. A loss may be near 0 and far above the usual."""
    if value is None:
        return None
    return value + (factor - 1) * max(abs(value), seen.excess if seen.spike.measure == measure else 0) / sensitivity


def _streaks(sightings: list[Sighting]) -> int:
    return len({each.streak for each in sightings})


def _without_outliers(streak: list[Sighting]) -> list[Sighting]:
    def usual(measure: str) -> float:
        return median_low(each.excess for each in streak if each.spike.measure == measure)

    return [each for each in streak if each.excess <= ALIKE * usual(each.spike.measure)]
