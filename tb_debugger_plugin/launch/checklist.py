"""The answer of `tb-debugger doctor`: what was found, what passed, and what was not examined."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..agent import sources
from ..agent.console import Styled, for_terminal
from ..agent.faults import report
from ..agent.health.findings import by_rule
from ..schema.catalog import Line
from ..schema.health import Examined, Finding, LeakMap

_WIDEST = 120
_PLACES_IN_FULL = 2


@dataclass
class Checklist:
    """The facts of a run that has ended. A rule with a finding is in no other part, whatever its `results` say."""

    headline: str
    findings: Sequence[Finding]
    results: Sequence[Examined] = ()
    gaps: Sequence[str] = ()
    advice: str = ""

    def lines(self, columns: int) -> list[Styled]:
        width = min(columns, _WIDEST) - 1
        parts = [_wrapped("tb-debugger doctor:", "bold", self.headline, width, indent=0)]
        parts += [list(_found(alike, width)) for alike in by_rule(self.findings)]
        others = [*self._listed("✓ Passed", "bold green", self._said("passed"), width)]
        others += self._listed("? Not examined", "bold yellow", [*self.gaps, *self._said("not_examined")], width)
        if names := ", ".join(report.rule_name(each.rule) for each in self._with("not_applicable")):
            others += _wrapped("- Nothing to look at:", "dim", names, width, indent=0, text_style="dim")
        parts += [others, _wrapped("", "", self.advice, width, indent=0)]
        return [line for part in parts if part for line in ([], *part)]

    def _with(self, outcome: str) -> list[Examined]:
        found = {each.rule for each in self.findings}
        return [each for each in self.results if each.outcome == outcome and each.rule not in found]

    def _said(self, outcome: str) -> list[str]:
        """Word each result, once for all the rules that have the same."""
        names: dict[str, list[str]] = {}
        for each in sorted(self._with(outcome), key=lambda each: not each.text):
            names.setdefault(each.text, []).append(report.rule_name(each.rule))
        return [": ".join(filter(None, [", ".join(rules), text])) for text, rules in names.items()]

    @staticmethod
    def _listed(title: str, style: str, items: Sequence[str], width: int) -> list[Styled]:
        lines = [line for each in items for line in _wrapped("", "", each, width, hanging=2)]
        return [[(title, style)], *lines] if lines else []


def _found(alike: Sequence[Finding], width: int) -> Iterator[Styled]:
    """Word one rule's findings. One cause may give a hundred, so only the first of each remedy is in full."""
    causes: dict[str, list[Finding]] = {}
    for each in alike:
        causes.setdefault(each.remedy, []).append(each)
    shown = [each[0] for each in causes.values()][:_PLACES_IN_FULL]
    for finding in shown:
        where = f"in {finding.layer}" if finding.layer else ""
        times = f"({finding.count:,} times)" if finding.count > 1 else ""
        yield from _wrapped(f"✗ {report.rule_name(finding.rule)}", "bold red", f"{where} {times}", width, indent=0)
        yield from _wrapped("", "", finding.text, width)
        yield from _quoted(finding.line, width) if finding.line else ()
        yield from _leak(finding.leak, width) if finding.leak else ()
        yield from _wrapped("Remedy:", "bold", finding.remedy, width) if finding.remedy else ()
    if rest := [each for each in alike if each not in shown]:
        yield from _wrapped(f"And {len(rest):,} more:", "bold", report.tensors_of(rest), width)


def _quoted(line: Line, width: int) -> list[Styled]:
    file = line.file.removeprefix(os.path.join(_STARTED_IN, ""))
    place, source = for_terminal(f"  {file}:{line.line}"), for_terminal(sources.text_at(line.file, line.line))
    if len(place) + len(source) + 2 <= width:
        return [[(place, "cyan"), (f"  {source}", "bold")]]
    rows = textwrap.wrap(
        source, width, initial_indent="    ", subsequent_indent="      ", max_lines=2, placeholder=" ..."
    )
    return [[(place, "cyan")], *([(each, "bold")] for each in rows)]


def _leak(leak: LeakMap, width: int) -> list[Styled]:
    return []


def _wrapped(
    label: str, style: str, text: str, width: int, indent: int = 2, hanging: int = 0, text_style: str = ""
) -> list[Styled]:
    """Fill lines with a label and a text. No name or path is broken."""
    lead, rest = " " * indent + label, " " * (max(indent, 2 * bool(label)) + hanging)
    whole = " ".join(f"{label} {for_terminal(text)}".split())
    rows = textwrap.wrap(
        whole,
        width,
        initial_indent=" " * indent,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    first = [[(row[: len(lead)], style), (row[len(lead) :], text_style)] for row in rows[:1]]
    return [*first, *([(row, text_style)] for row in rows[1:])]


_STARTED_IN = os.getcwd()
