"""The overflows that a loss scaler skips on purpose, and when that stops being an excuse."""

from ..diagnosis import Fault

_MOST_IN_A_ROW = 50  # A scaler that halves its scale has tried every sensible one long before this.
_LOWEST_SCALE = 2.0**-16


class Overflows:
    """The count of the updates that a loss scaler has skipped."""

    def __init__(self) -> None:
        self.skipped = self.in_a_row = 0

    def note(self, scale: float) -> bool:
        """Count one, and return whether it is still routine. Above 1, the scale itself may be what overflows."""
        self.skipped += 1
        self.in_a_row += 1
        return scale > 1 and self.in_a_row < _MOST_IN_A_ROW

    def end_streak(self) -> None:
        self.in_a_row = 0

    def can_be_cured(self, fault: Fault, scale: float) -> bool:
        """Gradients that are merely large come into range at a scale below 1. A division by 0 never does."""
        is_large = fault.origin.chain[0].phase == "backward" and " overflows " in fault.origin.cause
        return is_large and scale > _LOWEST_SCALE and self.in_a_row < _MOST_IN_A_ROW

    def describe(self, scale: float) -> str:
        return (
            f"The loss scaler has skipped {self.skipped:,} steps, the last {self.in_a_row:,} in a row. "
            f"Its scale is {scale:g}, and lowering it cannot help."
        )
