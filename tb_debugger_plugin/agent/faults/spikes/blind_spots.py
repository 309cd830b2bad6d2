"""The steps in which no spike of the loss could have been told."""

from dataclasses import dataclass, field

_MOST_RANGES = 3


@dataclass
class BlindSpot:
    """The steps that share one reason. Only the first few `ranges` are kept, each as its first and its last step."""

    why: str
    count: int = 0
    ranges: list[tuple[int, int]] = field(default_factory=list)
    _latest: int | None = None

    def add(self, step: int, earlier: int | None) -> None:
        """Count a step. `earlier` is that of its optimizer's update before, since not each need run in every step."""
        if step == self._latest:
            return
        self.count, self._latest = self.count + 1, step
        if self.ranges and self.ranges[-1][1] >= (step - 1 if earlier is None else earlier):
            self.ranges[-1] = self.ranges[-1][0], step
        elif len(self.ranges) < _MOST_RANGES:
            self.ranges.append((step, step))

    def __str__(self) -> str:
        """Return words such as "steps 0 to 19 and 250 (too little history)"."""
        parts = [f"{first} to {last}" if last > first else str(first) for first, last in self.ranges]
        if self.ranges[-1][1] != self._latest:
            parts.append(f"others, {self.count:,} in all")
        listed = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
        return f"step{'s' * (self.count > 1)} {listed} ({self.why})"
