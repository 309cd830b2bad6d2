"""This holds a run's findings, whichever part has made them, and keeps the tab's list the same."""

from collections.abc import Hashable

from ...schema.health import MOST_FINDINGS, Finding
from ..console import warn
from ..faults import report
from ..uplink.publisher import Publisher

_TOO_MANY = f"Health lists only its first {MOST_FINDINGS} findings."
_PRINTED_OF_A_RULE = 3


class Findings:
    """It prints each finding at most once."""

    def __init__(self, publisher: Publisher) -> None:
        self.standing: dict[Hashable, Finding] = {}
        self._publisher = publisher
        self._printed: set[Hashable] = set()

    def add(self, finding: Finding) -> None:
        """It replaces an earlier one with the same key."""
        if finding.key in self.standing or len(self.standing) < MOST_FINDINGS:
            self.standing[finding.key] = finding
            self._publisher.find(finding)
        else:
            self._publisher.notice("findings", _TOO_MANY)

    def withdraw(self, key: Hashable) -> None:
        if finding := self.standing.pop(key, None):
            self._publisher.withdraw(finding)

    def print_new(self, only: Finding | None = None) -> None:
        """One cause may give a finding for each of a hundred weights, so only the first few of a rule are printed."""
        new = [each for key, each in self.standing.items() if key not in self._printed and only in (None, each)]
        self._printed.update(each.key for each in new)
        for rule in dict.fromkeys(each.rule for each in new):
            alike = [each for each in new if each.rule == rule]
            shown = alike if rule == "unused_nonfinite" else alike[:_PRINTED_OF_A_RULE]
            for finding in shown:
                warn(report.finding_as_text(finding))
            if len(alike) > len(shown):
                warn(report.more_findings_as_text(alike[len(shown) :]))
