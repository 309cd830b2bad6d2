"""Reports and findings, as text for people and data for scripts. docs/reference/file-formats.md has the formats."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ...schema.catalog import STEP_START
from ...schema.control import Stop
from ...schema.health import Finding, Rule
from ...schema.origin import ChainOp, Operand, Origin, RecentStep
from .. import sources

FORMAT = 1
_CHAIN_SHOWN = 12
_STEPS_SHOWN = 6
_TENSORS_NAMED = 5


def as_text(origin: Origin, step: int, recent: Sequence[RecentStep], batch: int | None = None) -> str:
    first, spike = origin.chain[0], origin.spike
    rank, phase = "" if origin.rank is None else f" on rank {origin.rank}", "" if spike else f" ({first.phase})"
    within = "" if batch is None else f", in evaluation batch {batch}"
    lines = [f"{origin.headline}{phase} at step {step}{rank}{within}"]
    if first.file and first.line:
        lines += _quoted(first.file, first.line)
    if first.library and first.op != "input":
        lines += _quoted(first.library.file, first.library.line)
    said = [*origin.cause.splitlines(), spike and spike.verdict, origin.examples and origin.examples.text]
    said += [spike.layers, spike.updates] if spike else []
    lines += [*(f"  {each}" for each in [*said, origin.remedy and f"Remedy: {origin.remedy}"] if each), ""]
    operands = [*origin.inputs, *filter(None, [origin.output])]
    for operand in operands:
        at = f"; first bad at {list(operand.first_bad)}" if operand.first_bad and operand is origin.output else ""
        name = operand.name.removeprefix("origin.")
        name = f"{name} ({operand.label})" if operand.label and origin.kind == "nonfinite" else operand.label or name
        lines.append(f"  {name}: {operand.description}{at}")
    lines += [""] * bool(operands)
    if origin.kind == "nonfinite":
        chain = list(map(_link, origin.chain))
        if len(chain) > _CHAIN_SHOWN:
            chain[_CHAIN_SHOWN - 3 : -3] = [f"({len(chain) - _CHAIN_SHOWN} more)"]
        lines += [f"  From there to {origin.reached}:", *(f"    {link}" for link in chain), ""]
    lines += _table(recent[-_STEPS_SHOWN:])
    if origin.kind == "exception":
        return "\n".join(lines).rstrip()
    yet = "" if origin.can_skip or origin.ended_in else " yet"
    if not origin.is_inference:
        lines.append(f"  The weights are {'already changed' if origin.weights_changed else f'not updated{yet}'}.")
    if origin.ended_in:
        lines.append(f"  The program ended with {origin.ended_in} because of it.")
    return "\n".join([*lines, *([f"  {origin.caveat}"] if origin.caveat else [])]).rstrip()


def in_brief(origin: Origin, step: int) -> tuple[str, dict[str, Any]]:
    """Return the text and the data that stand in for a report which could not be made. It reads no source file."""
    text = " ".join(filter(None, [f"{origin.headline} at step {step}.", origin.cause, origin.caveat]))
    data = {"format": FORMAT, "kind": origin.kind, "step": step, "reached": origin.reached or None, "cause": text}
    return text, data | {"weights_changed": origin.weights_changed, "arrays": None, "saved": None, "others": []}


def _table(steps: Sequence[RecentStep]) -> list[str]:
    rows: list[tuple[str, ...]] = [("step", "loss", "gradient norm", "learning rate")]
    for each in steps:
        numbers = each.loss, each.gradient_norm, each.learning_rate
        rows.append((str(each.step), *("-" if number is None else f"{number:.4g}" for number in numbers)))
    return [*("  {:>8}  {:>11}  {:>13}  {:>13}".format(*row) for row in rows), ""] if steps else []


def more_findings_as_text(findings: Sequence[Finding]) -> str:
    return f"finding {rule_name(findings[0].rule)} holds for {len(findings):,} more: {tensors_of(findings)}"


def withdrawal_as_text(findings: Sequence[Finding]) -> str:
    which = "" if findings[0].tensor == STEP_START else f" for {tensors_of(findings)}"
    return f"finding {rule_name(findings[0].rule)} no longer holds{which}"


def tensors_of(findings: Sequence[Finding]) -> str:
    return ", ".join(each.tensor for each in findings[:_TENSORS_NAMED]) + ", ..." * (len(findings) > _TENSORS_NAMED)


def finding_as_text(finding: Finding) -> str:
    when = f"{finding.count:,} times, first at" if finding.count > 1 else "once at" if finding.is_event else "seen from"
    lines = _quoted(finding.line.file, finding.line.line) if finding.line else []
    lines += [f"  {finding.text}", *([f"  Remedy: {finding.remedy}"] if finding.remedy else [])]
    return "\n".join([f"finding {rule_name(finding.rule)}, {when} step {finding.step}", *lines])


def rule_name(rule: Rule) -> str:
    return rule.replace("_", "-")


def _quoted(file: str, line: int) -> list[str]:
    place = file if file.startswith("Cell In[") else f'File "{file}"'
    return [f"  {place}, line {line}", f"    {sources.text_at(file, line)}"]


def _link(op: ChainOp) -> str:
    own = f"{os.path.basename(op.file)}:{op.line}" if op.file else ""
    library = f"{os.path.basename(op.library.file)}:{op.library.line}" if op.library else ""
    layer = f"in {op.layer}" if op.layer not in ("", "output") else ""
    return "  ".join(filter(None, [f"{op.op} ({op.phase})", " > ".join(filter(None, [own, library])), layer]))


def _link_fields(op: ChainOp) -> dict[str, Any]:
    fields = {"op": op.op, "phase": op.phase, "file": op.file, "line": op.line, "layer": op.layer or None}
    return fields | {"library": {"file": op.library.file, "line": op.library.line} if op.library else None}


def _input_fields(operand: Operand) -> dict[str, Any]:
    fields = {"name": operand.name.removeprefix("origin."), "label": operand.label or None}
    return fields | {"description": operand.description, "overwritten": operand.overwritten}


def findings_as_data(findings: Iterable[Finding], gaps: Iterable[str]) -> dict[str, Any]:
    rows = [
        {
            "rule": rule_name(each.rule),
            "text": each.text,
            "step": each.step,
            "count": each.count,
            "layer": each.layer or None,
        }
        | {"file": each.line.file if each.line else None, "line": each.line.line if each.line else None}
        | {"remedy": each.remedy or None}
        for each in findings
    ]
    return {"format": FORMAT, "findings": rows, "gaps": list(gaps)}


def as_data(origin: Origin, stop: Stop, recent: Sequence[RecentStep]) -> dict[str, Any]:
    """Return a report as JSON data. `saved`, `arrays` and `others` are filled in as the files are written."""
    examples, spike = origin.examples, None if origin.received else origin.spike
    rows = [{"row": x.row, "index": x.index, "part": examples.part} for x in examples.worst_first] if examples else []
    first, chain = origin.chain[0], list(map(_link_fields, origin.chain))
    source = sources.text_at(first.file, first.line) if first.file and first.line else None
    chain[0] |= {"source": source, "stack": [f"{x.file}:{x.line} in {x.function}" for x in origin.stack]}
    return {
        "format": FORMAT,
        "kind": origin.kind,
        "step": stop.step,
        "program_step": stop.step if stop.program_step is None else stop.program_step,
        "origin": chain[0] | ({} if origin.rank is None else {"rank": origin.rank}),
        "chain": chain,
        "born": origin.born or None,
        "reached": origin.reached or None,
        "cause": origin.cause,
        "remedy": origin.remedy or None,
        "weights_changed": origin.weights_changed,
        "caveat": origin.caveat or None,
        "inputs": list(map(_input_fields, origin.inputs)),
        "examples": rows,
        "examples_note": examples.text if examples else None,
        "spike": msgspec.structs.asdict(spike) | {"tensor": spike.tensor or None} if spike else None,
        "recent": msgspec.to_builtins(list(recent)),
        "traceback": origin.traceback or None,
        "arrays": None,
        "saved": None,
        "others": [],
    }
