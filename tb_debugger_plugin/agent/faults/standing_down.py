"""What the user is told where the debugger only watches, because it does not understand every part of a step."""

RANKS_GAP = "ranks"  # The key of `missing_ranks`.
NOT_ALL_RANKS = "not every rank of the job has stopped at it"


def cannot_skip(reason: str) -> str:
    return f"The update cannot be skipped: {reason}."


def missing_ranks(debugged: int, size: int) -> str:
    """Return the gap of a job in which only so many ranks were seen."""
    return (
        f"Only {debugged} of the job's {size} ranks came under the debugger, so the others are not checked, "
        "and no rank can skip an update. Start each rank with tb-debugger."
    )


def skipped_in_part(reason: str) -> str:
    """Return the gap of a skip that could not leave the optimizer out."""
    return f"A skipped update may still have changed the optimizer's state, or the weights: {reason}."
