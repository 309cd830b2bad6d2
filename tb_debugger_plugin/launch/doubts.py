"""What a check has to say short of a fault: its findings, and the gaps in what it saw."""

from ..agent.console import warn
from ..schema.health import Finding
from .attachment import Attachment

_LEFT_ALONE = "A framework was left alone, for the reason given above."


def tell(attachment: Attachment, has_fault: bool) -> tuple[list[Finding], list[str]]:
    findings, gaps = list(attachment.session.program.findings.standing.values()), _gaps(attachment, has_fault)
    attachment.session.program.findings.sum_up()
    if gaps:
        told = attachment.registry.refusals.values()  # They were printed as soon as they were known.
        reasons = dict.fromkeys(_LEFT_ALONE if gap in told else gap for gap in gaps)
        warn(" ".join(["this run was not checked in full.", *reasons]))
    return findings, gaps


def _gaps(attachment: Attachment, has_fault: bool) -> list[str]:
    session, faults = attachment.session, attachment.session.faults
    gaps = list(session.program.findings.gaps.values())
    if session.error_boundary.error:
        gaps.append(session.error_boundary.summary)
    elif has_fault or not session.setup.options.checks_updates:
        return gaps
    elif not (faults.checks or attachment.registry.refusals):
        gaps.append("It saw no gradient computed in TensorFlow 2, Keras 3, PyTorch or JAX in this process.")
    elif 0 < faults.checks == faults.overflows.skipped:
        gaps.append("A loss scaler skipped every update, and the run ended before its scale could tell why.")
    return gaps
