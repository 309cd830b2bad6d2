"""A moment says where in a run a value was computed, or where a program stands."""

from collections.abc import Mapping

from msgspec import Struct


class Moment(Struct, frozen=True, gc=False):
    """Two values belong to the same batch exactly when their moments are equal. Every count starts at 0."""

    step: int = 0
    batch: int | None = None  # The evaluation batch, while the program evaluates.
    part: int = 0  # The forward and backward pass within the step, which has several under accumulation.

    def label(self, now: "Moment | None" = None) -> str:
        """Names the moment precisely enough to tell it from `now`."""
        if self.batch is not None:
            return f"step {self.step}, evaluation batch {self.batch}"
        if self.part or (now and now.step == self.step and now.part):
            return f"step {self.step}, pass {self.part}"
        return f"step {self.step}"


def older_note(moments: Mapping[str, Moment], now: Moment) -> str:
    """Says which of the named values are not of `now`, and is empty if all are."""
    return "; ".join(f"{name} is from {moment.label(now)}" for name, moment in moments.items() if moment != now)
