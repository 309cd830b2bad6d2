"""What the user is told where the debugger only watches, because it does not understand every part of a step."""

RANKS_GAP = "ranks"  # The key of `missing_ranks`.
NOT_ALL_RANKS = "not every rank of the job has stopped at it"


def cannot_skip(reason: str) -> str:
    return f"The update cannot be skipped: {reason}."


def missing_ranks(debugged: int, size: int) -> str:
    """Return the gap of a job in which only so many ranks were seen."""
    return (
        f"Only {debugged} of the job's {size} ranks ran a model under the debugger, so the others were not checked, "
        "and no rank can skip an update. Start each rank with tb-debugger."
    )
