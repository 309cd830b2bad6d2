"""A lenient load of a checkpoint that has matched few of its keys, and that no other load has put right."""

import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from ...schema.catalog import STEP_START
from ...schema.control import Breakpoint
from ...schema.health import Examined, Finding
from ..contract import Load
from .findings import Findings

MOST_LOADS = 256
_FEW = 0.1
_KEYS_TRIED = 32
_PART = re.compile(r"[^./]+[./]?")


class Checkpoints:
    """The loads so far. They are judged only later, since a program may try one way and then another."""

    def __init__(self, findings: Findings) -> None:
        self.examined = Examined("checkpoint_not_loaded", "not_applicable", "your code has made no lenient load")
        self.loads: list[Load] = []
        self._findings = findings
        self._judged = 0
        self._found: list[Finding] = []

    def judge(self, step: int) -> None:
        if self._judged == len(self.loads):
            return
        self._judged, found = len(self.loads), []
        for place, load in enumerate(self.loads):
            if load.line:
                finding = _finding(load, self.loads[:place], self.loads[place + 1 :], step)
                found += [finding] if finding else []
                self.examined = Examined("checkpoint_not_loaded", "passed", f"the load {_count(load)}")
        for key in {each.key for each in self._found} - {each.key for each in found}:
            self._findings.withdraw(key)
        for each in found:
            self._findings.add(self._findings.standing.get(each.key, each))
            self.examined = Examined("checkpoint_not_loaded", "found")
        self._found = found


def _count(load: Load) -> str:
    return f"matched {len(load.matched):,} of the model's {len(load.matched) + len(load.missing):,} keys"


def _finding(load: Load, earlier: Sequence[Load], later: Sequence[Load], step: int) -> Finding | None:
    """Find a load that has left over both weights and keys. An adapter's file or a larger checkpoint leaves one."""
    matched, unused = len(load.matched), load.unused
    if matched >= len(load.missing) or (unused is not None and matched >= max(1, len(unused))):
        return None
    old, new, renamed = _best_renaming(load)
    # A new head has other names in the place of the old ones, so only a prefix that is added or dropped is telling.
    is_telling = new.startswith(old) or old.startswith(new)
    is_renamed = len(renamed) > (matched if is_telling else min(len(load.missing), len(unused or ())) // 2)
    if is_renamed and is_telling:
        wanted, others = {load.missing[key] for key in renamed}, later
    elif matched <= _FEW * min(len(load.missing), len(unused or load.missing)):
        wanted, others = set(load.missing.values()), [*earlier, *later]  # It may be one shard of several.
    else:
        return None
    filled: set[Hashable] = set().union(*(each.matched.values() for each in others))
    if wanted & filled:
        return None
    first = renamed[0] if is_renamed else next(iter(load.missing))
    text = f"The load {_count(load)}, so {first} and the rest keep the values that they had."
    remedy = "Load it strictly to see what differs, and check that the file is this model's."
    if is_renamed:
        text += f" {len(renamed):,} more would match {_worded(old, new)}."
        change = f"key.replace({old!r}, {new!r}, 1)" if old else f"{new!r} + key"
        remedy = f"Rename each key of the checkpoint to {change}."
    elif unused:
        text += f" The checkpoint has {len(unused):,} other keys, such as {unused[0]}."
    elif unused is not None:
        text += " It was given none, as when a filter on their names has let none through."
    return Finding("checkpoint_not_loaded", first, text, step, load.line, Breakpoint(STEP_START), remedy=remedy)


def _best_renaming(load: Load) -> tuple[str, str, list[str]]:
    """Return the prefix whose replacement matches most of the missing keys, that replacement, and those keys."""
    unused, by_last = load.unused or (), defaultdict(list)
    for key in load.missing:
        parts = _PART.findall(key)[::-1]
        by_last[tuple(parts[:1])].append(parts)
    votes = Counter[tuple[str, str]]()
    for key in unused[:: len(unused) // _KEYS_TRIED + 1]:
        own = _PART.findall(key)[::-1]
        for other in by_last[tuple(own[:1])]:
            shared = sum(itertools.takewhile(bool, map(operator.eq, own, other)))
            votes["".join(own[shared:][::-1]), "".join(other[shared:][::-1])] += 1
    best: tuple[str, str, list[str]] = "", "", []
    for (old, new), _ in votes.most_common(_KEYS_TRIED):
        keys = [key for each in unused if each.startswith(old) and (key := new + each[len(old) :]) in load.missing]
        if (len(keys), -len(old + new)) > (len(best[2]), -len(best[0] + best[1])):
            best = old, new, keys
    return best


def _worded(old: str, new: str) -> str:
    if old and new:
        return f'with the prefix "{new}" in the place of "{old}"'
    return f'without the prefix "{old}"' if old else f'with the prefix "{new}" added'
