"""The answer of `tb-debugger doctor`: what was found, what passed, and what was not examined."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import not_

from ..agent import sources
from ..agent.console import Styled, for_terminal
from ..agent.faults.report import rule_name, tensors_of
from ..agent.health.findings import by_rule
from ..schema.catalog import Line
from ..schema.health import Examined, Finding

_WIDEST = 120
_ROWS = 24  # The first is empty, and may scroll away to make room for the prompt.
_MOST_PLACES = 3
_SYMPTOMS = ("dead_relu", "saturated", "vanishing_gradient", "exploding_gradient", "no_gradient", "spike")


@dataclass
class Checklist:
    """The facts of a run that has ended. A rule with a finding is in no other part, whatever its `results` say."""

    headline: str
    findings: Sequence[Finding]
    folder: str  # Files are named from here.
    results: Sequence[Examined] = ()
    gaps: Sequence[str] = ()
    advice: str = ""

    def lines(self, columns: int) -> list[Styled]:
        """Lay it out. What each rule tried, or why it does not apply, is said only if the screen has room."""
        width = min(columns, _WIDEST) - 1
        parts = [_filled("tb-debugger doctor:", "bold", self.headline, width)]
        for alike in by_rule(sorted(self.findings, key=lambda each: each.rule in _SYMPTOMS)):  # Causes come first.
            parts += [list(self._found(each, width)) for each in _by_remedy(alike)]
        for is_brief in (False, True):
            rest = _listed("✓ Passed", "bold green", self._said("passed", is_brief), width)
            rest += _listed("? Not examined", "bold yellow", [*self.gaps, *self._said("not_examined")], width)
            rest += _listed("- Nothing to look at", "dim", self._said("not_applicable", is_brief), width, "dim")
            rest += _filled("", "", self.advice, width, text_style="bold")
            if len(lines := [line for part in [*parts, rest] if part for line in ([], *part)]) <= _ROWS:
                break
        return lines

    def _said(self, outcome: str, is_brief: bool = False) -> list[str]:
        """Word the results with this outcome, once for all the rules that have the same text."""
        found = {each.rule for each in self.findings}
        names: dict[str, list[str]] = {}
        for each in self.results:
            if each.outcome == outcome and each.rule not in found:
                names.setdefault("" if is_brief else each.text, []).append(rule_name(each.rule))
        return [": ".join(filter(None, [", ".join(names[text]), text])) for text in sorted(names, key=not_)]

    def _found(self, alike: Sequence[Finding], width: int) -> Iterator[Styled]:
        """Word the findings of one cause. It may give a hundred, so only the first is in full."""
        first, *others = alike
        where = f"in {first.layer}" if first.layer not in ("", "output") else ""
        times = f"({first.count:,} times)" if first.count > 1 else ""
        yield from _filled(f"✗ {rule_name(first.rule)}", "bold red", f"{where} {times}", width)
        yield from _filled("", "", first.text, width, indent=2, hanging=2)
        yield from self._quoted(first.line, width) if first.line else ()
        if others:
            places = list(
                dict.fromkeys(self._place(each.line) for each in others if each.line not in (None, first.line))
            )
            at = f" (at {', '.join(places[:_MOST_PLACES])}{', ...' * (len(places) > _MOST_PLACES)})" if places else ""
            yield from _filled(f"And {len(others):,} more:", "", tensors_of(others) + at, width, indent=2)
        yield from _filled("Remedy:", "green", first.remedy, width, indent=2) if first.remedy else ()

    def _place(self, line: Line | None) -> str:
        return f"{line.file.removeprefix(os.path.join(self.folder, ''))}:{line.line}" if line else ""

    def _quoted(self, line: Line, width: int) -> list[Styled]:
        place, source = for_terminal(f"  {self._place(line)}"), for_terminal(sources.text_at(line.file, line.line))
        if len(place) + len(source) + 2 <= width:
            return [[(place, "cyan"), (f"  {source}", "bold")]]
        rows = textwrap.wrap(source, max(width - 4, 8), max_lines=2, placeholder=" ...")
        return [[(place, "cyan")], *([(f"    {each}", "bold")] for each in rows)]


def _by_remedy(findings: Sequence[Finding]) -> list[list[Finding]]:
    groups: dict[str, list[Finding]] = {}
    for each in findings:
        groups.setdefault(each.remedy, []).append(each)
    first_few, rest = list(groups.values())[:_MOST_PLACES], list(groups.values())[_MOST_PLACES:]
    first_few[-1] += [each for group in rest for each in group]  # Remedies may name their layers, and so all differ.
    return first_few


def _listed(title: str, style: str, items: Sequence[str], width: int, item_style: str = "") -> list[Styled]:
    lines = [line for each in items for line in _filled("", "", each, width, indent=2, text_style=item_style)]
    return [[(title, style)], *lines] if lines else []


def _filled(
    label: str, style: str, text: str, width: int, indent: int = 0, hanging: int = 0, text_style: str = ""
) -> list[Styled]:
    """Fill lines with a label and a text. Those after the first begin at `hanging`, or else 2 further in."""
    filler = textwrap.TextWrapper(width, " " * indent, " " * (hanging or indent + 2))
    filler.break_long_words = filler.break_on_hyphens = False  # A name or a path must stay whole, to be searched for.
    rows, cut = filler.wrap(" ".join(f"{label} {for_terminal(text)}".split())), indent + len(label)
    first = [[(row[:cut], style), (row[cut:], text_style)] for row in rows[:1]]
    return [*first, *([(row, text_style)] for row in rows[1:])]
