"""The place in a run where a value was computed, or where a program stands."""

from collections.abc import Mapping

from msgspec import Struct


class Moment(Struct, frozen=True, gc=False):
    """A step with its pass or evaluation batch, counted from 0. Equal moments mean the same batch, and only they do."""

    step: int = 0
    batch: int | None = None  # The evaluation batch, while the program evaluates.
    part: int = 0  # The forward and backward pass within the step, which has several under accumulation.

    def label(self, now: "Moment | None" = None) -> str:
        """Name the moment precisely enough to tell it from `now`."""
        if self.batch is not None:
            return f"step {self.step}, evaluation batch {self.batch}"
        if self.part or (now and now.step == self.step and now.part):
            return f"step {self.step}, pass {self.part}"
        return f"step {self.step}"


def older_note(moments: Mapping[str, Moment], now: Moment) -> str:
    """Return which of the named values are not of `now`, and is empty if all are."""
    return "; ".join(f"{name} is from {moment.label(now)}" for name, moment in moments.items() if moment != now)
