"""Signs that a program means a NaN, for where no adapter can see what becomes of it, as in NumPy."""

import itertools
import re
from collections.abc import Iterator

from ....schema.catalog import Line
from ... import sources
from ...contract import Batch

_REDUCTIONS = r"\bnan(mean|median|sum|prod|std|var|min|max|arg(min|max)|percentile|quantile)\b"
# A test for NaNs that selects, unlike one that is only printed or asserted.
_SELECTIONS = r"(\[|\bwhere\(|\bmasked_\w+\()[^\]]*\bis(nan|finite)\(|~[\w.]*isnan\("
_LATER = re.compile(rf"{_REDUCTIONS}|{_SELECTIONS}|\bnan_to_num|\bmasked_invalid\b")
# On the line of a model's call, what cleans a plain variable cleans the input.
_AROUND = re.compile(rf"{_REDUCTIONS}|\bnan_to_num\([^)]*\(|\)\.nan_to_num")
_BLANK = re.compile(r"\b(new_)?empty(_like)?\(|\btorch\.(Float|Half)?Tensor\(")
_HUGE, _DENORMAL = 1e18, 1e-37


def expects_nans(stack: tuple[Line, ...]) -> bool:
    """Return whether the user's running code goes on to call a function that is made for NaNs, such as `nanmean`."""
    for line in (each for each in stack if not each.library):
        own, *later = _code_from(line) or [""]
        if _AROUND.search(own) or any(map(_LATER.search, later)):
            return True
    return False


def _code_from(line: Line) -> list[str]:
    """Return the code from this line to the end of the outermost function or class, or else of the file."""
    code = _without_comments(line.file, line.line)
    is_top = line.function == "<module>"
    return list(code if is_top else itertools.takewhile(lambda each: not each[:1].isalpha(), code))


def _without_comments(file: str, first: int = 1) -> Iterator[str]:
    return (each.partition("#")[0] for each in sources.lines_of(file)[first - 1 :])


def passes_blank(stack: tuple[Line, ...]) -> bool:
    """Return whether the user's running lines pass on a tensor that nothing has filled, as from `torch.empty`."""
    for line in (each for each in stack if not each.library):
        code = list(_without_comments(line.file))
        own, text = "".join(code[line.line - 1 : line.line]), "\n".join(code)
        blanks = {each.partition("=")[0].strip() for each in code if _BLANK.search(each)}
        passed = (re.escape(each) for each in blanks.intersection(re.findall(r"[\w.]+", own) + re.findall(r"\w+", own)))
        if _BLANK.search(own) or any(not re.search(rf"\b{each}(\[.*\] *=|(\[.*\])?\.copy_)", text) for each in passed):
            return True
    return False


def is_made_up(batch: Batch | None) -> bool:
    """Return whether a batch looks like stray bytes or a constant, and not like data."""
    floats = [each for each in batch.tensors.values() if "float" in each.dtype] if batch else []
    for summary in filter(None, (each.summary() for each in floats)):
        largest = max(abs(summary.min or 0), abs(summary.max or 0))
        if summary.nan or summary.pos_inf or not _DENORMAL < largest < _HUGE or summary.min == summary.max:
            return True
    return False
