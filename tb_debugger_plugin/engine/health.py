"""A program's Health samples and findings. The program measures and judges them itself."""

import time
from collections import deque
from collections.abc import Hashable

from ..schema.health import MOST_FINDINGS, Finding, HealthSample

_LEASE_SECONDS = 4.0
_SAMPLES = 120
_ROWS = 40_000


class Health:
    """One program's recent samples and its findings, and whether anyone is looking."""

    def __init__(self) -> None:
        self.samples: deque[HealthSample] = deque()
        self.findings: dict[Hashable, Finding] = {}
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

    def find(self, finding: Finding, holds: bool) -> None:
        if not holds:
            self.findings.pop(finding.key, None)
        elif finding.key in self.findings or len(self.findings) < MOST_FINDINGS:
            self.findings[finding.key] = finding
