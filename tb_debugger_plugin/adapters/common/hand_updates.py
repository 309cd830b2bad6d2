"""The rule for when a program's own writes to its weights are its steps, although it has an optimizer."""

from ...agent.contract import Agent

_MOST_INSIDE_A_STEP = 64


class HandLead:
    """Says whether updates by hand have the lead, and so end steps.

    A write between two passes may only perturb the weights, as SAM and adversarial training do. So such writes take
    the lead once more of them have come in a row than an optimizer's update has ever followed.
    """

    def __init__(self, agent: Agent, stand_in: object) -> None:
        """The agent takes the `stand_in` for the optimizer of those updates."""
        self.is_taken = False
        self._agent, self._stand_in = agent, stand_in
        self._in_a_row, self._usual = 0, 1

    def updated_by_hand(self) -> int:
        """Return how many steps this update turns out to end: none, itself, or all in a row as it takes the lead."""
        self._in_a_row += 1
        if self.is_taken or self._in_a_row <= self._usual:
            return int(self.is_taken)
        self.is_taken = True
        self._agent.optimizer_made(self._stand_in)
        return self._in_a_row

    def optimizer_updated(self, optimizer: object) -> None:
        if self.is_taken:
            self._agent.optimizer_made(optimizer)  # That gives it the lead again.
        if self._in_a_row <= _MOST_INSIDE_A_STEP:
            self._usual = max(self._usual, self._in_a_row)
        self.is_taken, self._in_a_row = False, 0
