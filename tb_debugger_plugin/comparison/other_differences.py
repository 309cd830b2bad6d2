"""What differs between two runs besides their numbers: layers, command lines, versions and sources."""

import difflib
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..saved.runs import StoredRun
from .judging import Judgement
from .matching import without_call
from .result import OtherDifference
from .tensors import Tensor

_NAMES = 200
_PATCH_LINES = 2_000
_FILE_LINES = 20_000  # Longer files are only said to differ, since the time to compare them can grow with the square.


def sections_of(judgement: Judgement) -> tuple[OtherDifference, ...]:
    a, b = judgement.runs
    names = dict.fromkeys((without_call(one.name), without_call(other.name)) for one, other in judgement.matched())
    renamed = [f"{one} is {other} in B" for one, other in names if one != other]
    commands = [f"{name}  {shlex.join(run.header.command)}" for name, run in (("A", a), ("B", b))]
    in_a, in_b = a.header.versions, b.header.versions
    others = [name for name in in_a | in_b if in_a.get(name) != in_b.get(name)]
    versions = [f"{name}: {in_a.get(name, 'not loaded')} in A, {in_b.get(name, 'not loaded')} in B" for name in others]
    sections = (
        OtherDifference("Not matched in A", _bounded(_listed(judgement.unmatched(0)), _NAMES)),
        OtherDifference("Not matched in B", _bounded(_listed(judgement.unmatched(1)), _NAMES)),
        OtherDifference("Matched by value, order or shape", _bounded(renamed, _NAMES)),
        OtherDifference("Command line", tuple(commands) if a.header.command != b.header.command else ()),
        OtherDifference("Versions", tuple(versions)),
        OtherDifference("Sources", _bounded(list(_patch(a, b)), _PATCH_LINES), is_patch=True),
    )
    return tuple(each for each in sections if each.lines)


def _bounded(lines: Sequence[str], most: int) -> tuple[str, ...]:
    return (*lines[:most], *[f"… and {len(lines) - most:,} more"] * (len(lines) > most))


def _listed(tensors: Sequence[Tensor]) -> list[str]:
    """Return a line for each layer, which its calls share."""
    calls: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        calls[without_call(tensor.name)].append(tensor)
    return [_described(each[0]) + f", {len(each):,} calls" * (len(each) > 1) for each in calls.values()]


def _described(tensor: Tensor) -> str:
    role = tensor.entry.role.removeprefix("updated_")
    return f"{tensor.name} ({tensor.entry.op if role == 'output' else role}, {list(tensor.digest.shape)})"


def _files(run: StoredRun) -> dict[str, str]:
    """Return a run's files by their paths from the script's, as two checkouts lie apart. The script goes by ""."""
    paths = list(run.contents.sources)
    folder = os.path.dirname(paths[0]) + os.sep if paths else ""
    return {path.removeprefix(folder) if place else "": path for place, path in enumerate(paths)}


def _patch(a: StoredRun, b: StoredRun) -> Iterator[str]:
    first, second = _files(a), _files(b)
    for name in sorted(first.keys() - second.keys()):  # The folders may be related in some other way.
        namesakes = [each for each in second.keys() - first.keys() if os.path.basename(each) == os.path.basename(name)]
        if len(namesakes) == 1:
            second[name] = second.pop(namesakes[0])
    for name in (each for each in first if each in second):
        old, new = a.contents.sources[first[name]], b.contents.sources[second[name]]
        if old != new and max(len(old), len(new)) > _FILE_LINES:
            yield f"{first[name]} of A and {second[name]} of B differ"
        elif old != new:
            yield from difflib.unified_diff(old, new, f"A  {first[name]}", f"B  {second[name]}", n=1, lineterm="")
    for run, own, other in (("A", first, second), ("B", second, first)):
        yield from (f"Only {run} loaded {path}" for name, path in own.items() if name not in other)
