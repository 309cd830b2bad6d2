"""A program's Health samples and findings. The program measures and judges them itself."""

import time
from collections import deque
from collections.abc import Hashable

from ..schema.health import MOST_FINDINGS, Checklist, Finding, HealthSample
from ..schema.messages import Examining

_LEASE_SECONDS = 4.0
_SAMPLES = 120
_ROWS = 40_000


class Health:
    """One program's recent samples, its findings and its checklist, and whether anyone is looking."""

    def __init__(self) -> None:
        self.samples: deque[HealthSample] = deque()
        self.findings: dict[Hashable, Finding] = {}
        self.checklist: Checklist | None = None
        self.awaits_checklist = False  # The latest command has asked for the experiments, and they have not answered.
        self.experiment: Examining | None = None  # This one is running.
        self._wanted_until = 0.0

    def want(self, seconds: float = _LEASE_SECONDS) -> None:
        self._wanted_until = max(self._wanted_until, time.monotonic() + seconds)

    def is_wanted(self) -> bool:
        return time.monotonic() < self._wanted_until

    def add(self, sample: HealthSample) -> None:
        self.samples.append(sample)
        rows = len(sample.layers) + len(sample.weights) + 1
        while len(self.samples) > max(1, min(_SAMPLES, _ROWS // rows)):
            self.samples.popleft()

    def released(self, for_experiments: bool) -> None:
        self.awaits_checklist, self.experiment = for_experiments, None

    def began(self, experiment: Examining) -> None:
        self.experiment = experiment

    def checked(self, checklist: Checklist) -> None:
        self.checklist, self.awaits_checklist, self.experiment = checklist, False, None

    def find(self, finding: Finding, holds: bool) -> None:
        if not holds:
            self.findings.pop(finding.key, None)
        elif finding.key in self.findings or len(self.findings) < MOST_FINDINGS:
            self.findings[finding.key] = finding
