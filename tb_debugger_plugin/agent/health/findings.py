"""A run's findings and gaps, whichever part has made them. The tab's list is kept the same."""

from collections.abc import Callable, Container, Hashable, Iterable

from msgspec import structs

from ...schema.health import MOST_FINDINGS, Examined, Finding, Rule
from ..console import warn
from ..error_boundary import ErrorBoundary
from ..faults import report
from ..uplink.publisher import Publisher
from .remedies import REMEDIES

_TOO_MANY = f"Health lists only its first {MOST_FINDINGS} findings."
_PRINTED_OF_A_RULE = 3


class Findings:
    """The findings that stand. They are printed as they come, since the job may be killed before it ends."""

    def __init__(self, publisher: Publisher, error_boundary: ErrorBoundary) -> None:
        self.standing: dict[Hashable, Finding] = {}
        self.gaps: dict[str, str] = {}  # By key, what has gone unchecked.
        self.outcomes: dict[Rule, Examined] = {}  # Of the rules that have met what they apply to, apart from findings.
        self.prints = True
        self._listener: Callable[[], None] = lambda: None
        self._publisher, self._attempt = publisher, error_boundary.attempt
        self._has_changed = False
        self._printed: dict[Hashable, Finding] = {}  # As the log has them.
        self._withdrawn: set[Hashable] = set()  # One that comes and goes is taken back only once before the end.

    def set_listener(self, on_change: Callable[[], None]) -> None:
        self._listener = on_change

    def publish_again(self) -> None:
        with self._attempt("write the findings"):
            self._listener()

    def add_gap(self, key: str, text: str) -> None:
        if self.gaps.get(key) != text:
            self.gaps[key] = text
            self.publish_again()
        self._publisher.notice(key, text)

    def looked(self, rule: Rule, why_not: str = "") -> None:
        """Note that a rule has judged something, or why it could not. Only one that has can be said to have passed."""
        if not (rule in self.outcomes and self.outcomes[rule].outcome == "passed"):
            self.outcomes[rule] = Examined(rule, "not_examined" if why_not else "passed", why_not)

    def add(self, finding: Finding) -> None:
        """Add a finding, in the place of an earlier one with the same key."""
        finding = structs.replace(finding, remedy=finding.remedy or REMEDIES.get(finding.rule, ""))
        if finding.key in self.standing or len(self.standing) < MOST_FINDINGS:
            self._has_changed |= self.standing.get(finding.key) != finding
            self.standing[finding.key] = finding
            self._publisher.find(finding)
        else:
            self._publisher.notice("findings", _TOO_MANY)

    def withdraw(self, key: Hashable) -> None:
        if finding := self.standing.pop(key, None):
            self._has_changed = True
            self._publisher.withdraw(finding)

    def flush(self) -> None:
        """Print what has been found or withdrawn since the last call."""
        if self._has_changed:
            self._has_changed = False
            self.publish_again()  # First, in case stderr holds us up.
            if self.prints:
                self._print_changes(spared=self._withdrawn)

    def sum_up(self, with_counts: bool = True) -> None:
        """Bring the log up to date as the run ends. An event that has come again is printed with its count."""
        self._print_changes(spared=())
        for key, finding in self.standing.items():
            if with_counts and finding.count > self._printed[key].count:
                self._printed[key] = finding
                self._print(finding)

    def _print_changes(self, spared: Container[Hashable]) -> None:
        """Print what is new. One cause may give a finding for each of a hundred weights, so only a few are in full."""
        gone = [self._printed.pop(key) for key in list(self._printed) if key not in self.standing and key not in spared]
        self._withdrawn.update(each.key for each in gone)
        for alike in by_rule(gone):
            warn(report.withdrawal_as_text(alike))
        for alike in by_rule(each for key, each in self.standing.items() if key not in self._printed):
            earlier = sum(each.rule == alike[0].rule for each in self._printed.values())
            room = len(alike) if alike[0].is_event else max(0, _PRINTED_OF_A_RULE - earlier)
            self._printed.update((each.key, each) for each in alike)
            for finding in alike[:room]:
                self._print(finding)
            if alike[room:]:
                warn(report.more_findings_as_text(alike[room:]))

    def _print(self, finding: Finding) -> None:
        with self._attempt("word a finding") as wording:
            warn(report.finding_as_text(finding))
        if wording.failure:
            warn(f"finding at step {finding.step}: {finding.text}")


def by_rule(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.rule, []).append(finding)
    return list(groups.values())
