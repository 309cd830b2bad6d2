"""The wording and the layout of `doctor`'s checklist, and how it reaches a terminal."""

import os
import sys
from typing import get_args

import pytest

from tb_debugger_plugin.agent import console
from tb_debugger_plugin.launch.checklist import Checklist
from tb_debugger_plugin.schema.catalog import Line
from tb_debugger_plugin.schema.control import Breakpoint
from tb_debugger_plugin.schema.health import Examined, Finding, Rule


def finding(rule, layer, text, line=None, remedy="Mend it."):
    return Finding(rule, f"{layer}.weight", text, 0, line, Breakpoint("loss"), layer=layer, remedy=remedy)


def laid_out(checklist, columns=80):
    return ["".join(text for text, _ in line) for line in checklist.lines(columns)]


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "train.py").write_text("    y = x[red] + '\x1b[2J'\nfc = Linear()\n")
    return str(path)


def test_findings_come_first_and_then_what_passed_and_what_was_not_examined(tmp_path, source):
    findings = [
        finding("dead_relu", "fc", "All are zero.", Line(source, 2)),
        finding("sees_future", "attn[/b]", "It changes by 3%.", Line(source, 1), "Mask it."),
    ]
    results = [
        Examined("saturated", "passed"),
        Examined("dead_relu", "passed"),
        Examined("mixes_examples", "passed", "half of the batch was changed"),
        Examined("sees_padding", "not_examined", "it is sharded"),
        Examined("random_in_eval", "not_examined", "it is sharded"),
        Examined("ranks_differ", "not_applicable"),
    ]
    assert laid_out(Checklist("2 findings.", findings, str(tmp_path), results, ["A child trains."])) == [
        "",
        "tb-debugger doctor: 2 findings.",
        "",
        "✗ sees-future in attn[/b]",
        "  It changes by 3%.",
        r"  train.py:1  y = x[red] + '\x1b[2J'",
        "  Remedy: Mask it.",
        "",
        "✗ dead-relu in fc",
        "  All are zero.",
        "  train.py:2  fc = Linear()",
        "  Remedy: Mend it.",
        "",
        "✓ Passed",
        "  mixes-examples: half of the batch was changed",
        "  saturated",
        "? Not examined",
        "  A child trains.",
        "  sees-padding, random-in-eval: it is sharded",
        "- Nothing to look at",
        "  ranks-differ",
    ]


def test_a_hundred_findings_of_one_cause_and_all_other_rules_fit_a_screen(tmp_path, source):
    findings = [finding("never_changes", f"fc{n}", "No change. " * 12, Line(source, 1 + bool(n))) for n in range(100)]
    results = [Examined(each, "passed", f"{each} was tried") for each in get_args(Rule)]
    lines = laid_out(Checklist("100 findings.", findings, str(tmp_path), results))
    assert len(lines) <= 24 and max(map(len, lines)) < 80
    text = " ".join(" ".join(lines).split())
    assert "And 99 more: fc1.weight, fc2.weight, fc3.weight, fc4.weight, fc5.weight, ... (at train.py:2)" in text
    assert "dead-relu, saturated" in text and "was tried" not in text


@pytest.fixture
def terminal(monkeypatch):
    """Give a function that calls another with a terminal for stderr, and returns what that has received."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)

    def received(write, encoding="utf-8"):
        reader, writer = os.openpty()
        with open(reader, encoding="utf-8") as screen, open(writer, "w", encoding=encoding) as stream:
            with monkeypatch.context() as patch:
                patch.setattr(sys, "stderr", stream)
                write()
            print("end", file=stream, flush=True)
            return "".join(_until_end(screen))

    return received


def _until_end(screen):
    for line in screen:
        yield line.removesuffix("end\n")
        if line.endswith("end\n"):
            return


def test_only_a_terminal_gets_colour_and_names_stay_text(terminal, monkeypatch):
    checklist = Checklist("1 finding.", [finding("dead_relu", "[bold]\x1b[2J", "Zero.")], "/")
    assert "\x1b[1;31m✗ dead-relu\x1b[0m in [bold]\\x1b[2J\n" in terminal(lambda: console.show(checklist.lines))
    monkeypatch.setenv("NO_COLOR", "1")
    plain = terminal(lambda: console.show(checklist.lines), "ascii")
    assert "\nx dead-relu in [bold]\\x1b[2J\n" in plain and "\x1b" not in plain


def test_progress_leaves_the_cursor_where_it_was_and_is_erased_ahead_of_a_message(terminal):
    shown = terminal(lambda: (console.show_status("update 3"), console.warn("a fault")))
    assert shown.startswith("\x1bD\x1bM\x1b7") and shown.endswith("update 3\x1b8\x1b[Jtb-debugger: a fault\n")
