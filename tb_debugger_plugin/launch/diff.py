"""`tb-debugger diff`, which prints how two recordings differ, writes the report, and opens the tab."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..agent.console import for_terminal, warn
from ..agent.files import write_json
from ..comparison.judging import Judgement
from ..comparison.outcome import outcome_of
from ..comparison.result import Outcome, Side
from ..comparison.steps import NothingInCommon
from ..saved.folder import Unreadable
from ..saved.runs import open_run
from . import board

REPORT_FORMAT = 1
CANNOT_COMPARE, FOUND_DIFFERENCE = 2, 3
_NAMES, _PATCH_LINES = 12, 40  # The terminal shows so many lines of a section. The tab and the report have more.


def diff(a: str, b: str, tolerance: float | None, report: Path | None, opens_tab: bool, port: int | None) -> int:
    """Return the exit status."""
    try:
        outcome = outcome_of(Judgement(open_run(a), open_run(b), tolerance))
    except Unreadable as error:
        warn(str(error))
        return CANNOT_COMPARE
    except NothingInCommon as error:
        warn(f"the recordings {a} (A) and {b} (B) have nothing in common: {error}.")
        return CANNOT_COMPARE
    if report:
        warn(write_json(report, _report(outcome)))
    _print(_lines(outcome))
    if opens_tab:
        try:
            board.show_comparison(Path(a).absolute(), Path(b).absolute(), tolerance, port)
        except ConnectionError as error:
            warn(str(error))
    return FOUND_DIFFERENCE if outcome.first else 0


def _print(lines: Iterator[str]) -> None:
    try:
        print("\n".join(for_terminal(line).replace("\n", r"\n") for line in lines), flush=True)
    except BrokenPipeError:  # A reader such as `head` has left. Python would fail again at exit, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _lines(outcome: Outcome) -> Iterator[str]:
    if first := outcome.first:
        yield f"First difference: {first.place}"
        yield from (f"  {each}" for each in (first.sentence, *first.facts))
        for run, side in (("A", first.a), ("B", first.b)):
            yield f"  {run}  {side.tensor}  " + (f"{side.dtype} {list(side.shape)}" if side.dtype else "(missing)")
            for source in filter(None, (side.source, side.library_source)):
                yield f"     {source.file}:{source.line}:  {source.text}"
    else:
        yield outcome.headline
    yield from (outcome.summary, *outcome.notices)
    for section in outcome.sections:
        most = _PATCH_LINES if section.is_patch else _NAMES
        yield from ("", f"{section.title}:", *(f"  {each}" for each in section.lines[:most]))
        if len(section.lines) > most:
            yield "  … and more, which --open and --report show"


def _place(side: Side) -> dict[str, Any]:
    source = side.source or side.library_source
    return {"step": side.step, "tensor": side.tensor, "file": source and source.file, "line": source and source.line}


def _report(outcome: Outcome) -> dict[str, Any]:
    first = outcome.first
    details = first and {
        "cause": first.cause,
        "text": " ".join([first.sentence, *first.facts]),
        "error": first.error,
        "a": _place(first.a),
        "b": _place(first.b),
    }
    return {
        "format": REPORT_FORMAT,
        "first": first and {"step": first.b.step, "phase": first.phase} | _place(first.b),
        "identical": outcome.is_identical,
        "details": details,
        "notices": list(outcome.notices),
        "sections": {each.title: list(each.lines) for each in outcome.sections},
    }
