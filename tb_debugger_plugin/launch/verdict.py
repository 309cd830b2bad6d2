"""The last line of `tb-debugger check`: what was checked, what came of it, and what was not checked."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..agent.session import Session
from ..schema.health import Finding


@dataclass
class Verdict:
    """The facts of a run that has ended. Its text claims no more than they show."""

    session: Session
    findings: Sequence[Finding]
    gaps: Sequence[str]
    has_succeeded: bool
    was_stopped: bool

    def __str__(self) -> str:
        if not self.session.setup.options.checks_updates:
            return f"looked only for exceptions, and not for NaN or Inf: {self._faults() or 'none came'}."
        outcome, left_out = self._faults() or self._without_fault(), self._left_out()
        text = f"checked {self._checked()}: {outcome}." if outcome else f"checked {self._checked()}."
        return f"{text} Not checked: {'; '.join(left_out)}." if left_out else text

    @property
    def _only_infers(self) -> bool:
        outputs = self.session.faults.outputs
        return bool(outputs.checked) and not outputs.has_trained

    @property
    def _tells_spikes(self) -> bool:
        return "spike" in self.session.setup.options.break_on and not self._only_infers

    def _checked(self) -> str:
        faults, batches = self.session.faults, self.session.boundaries.evaluation_batches
        if self._only_infers:
            return f"the outputs of {counted(faults.outputs.checked, 'model call')}"
        skipped = f" (a loss scaler skipped {faults.overflows.skipped:,})" if faults.overflows.skipped else ""
        evaluated = f" and {counted(batches, 'evaluation batch', 'es')}" if batches else ""
        return f"{counted(faults.checks, 'update')}{skipped}{evaluated}"

    def _faults(self) -> str:
        responder, bad = self.session.faults.responder, self.session.faults.outputs.bad
        if not responder.count:
            return ""
        if self.was_stopped:
            return "stopped at a fault" if responder.count == 1 else f"stopped after {responder.count:,} faults"
        did = "found" if responder.has_exited or responder.has_died or self._only_infers else "trained on past"
        text = (
            f"{bad:,} held a NaN or +Inf" if self._only_infers and bad else f"{did} {counted(responder.count, 'fault')}"
        )
        return text if self.has_succeeded else f"{text}; the script then ended with a status of its own"

    def _without_fault(self) -> str:
        faults, rules = self.session.faults, {each.rule for each in self.findings}
        found = [counted(len(self.findings), "finding")] if self.findings else []
        if "nonfinite_state" in rules:
            claims = ["a NaN or Inf got into a weight or a buffer"]
        elif self.gaps or not self.has_succeeded:
            claims = []
        elif self._only_infers:
            cleaned = faults.outputs.cleaned
            claims = [
                f"{cleaned:,} held a NaN or +Inf that the program expected" if cleaned else "none held a NaN or +Inf"
            ]
        elif self.findings:
            claims = ["no update consumed a NaN or Inf"]
        else:
            claims = ["no NaN or Inf reached a loss, a gradient or a weight"]
        if claims and not self.findings and (count := faults.audit.most_seen):
            claims.append(
                f"none appeared in the {count:,} weights and buffers" if count > 1 else "none appeared in the state"
            )
        blind = sum(each.count for each in faults.spikes.blind_spots())
        has_no_spike = claims and self._tells_spikes and "spike" not in rules and blind < faults.checks
        return "; ".join([*(["no spike"] if has_no_spike else []), *claims, *found])

    def _left_out(self) -> list[str]:
        if self.was_stopped:
            return []
        spots = self.session.faults.spikes.blind_spots() if self._tells_spikes else []
        gaps = [f"{counted(len(self.gaps), 'gap')}, named above"] if self.gaps else []
        return [*(f"spikes in {each}" for each in spots), *gaps]


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"
