"""The `tb-debugger` command."""

import argparse
import itertools
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .adapters import lightning
from .agent.console import for_terminal, warn
from .agent.faults.options import ACTIONS, FaultOptions, folder_from, kinds_from, options_from, sensitivity_from
from .agent.faults.response import FOUND_FAULT, FaultExit
from .agent.uplink.connection import Target
from .api import DEFAULT_ADDRESS
from .launch import board
from .launch.attachment import Attachment
from .launch.check import Check
from .launch.doctor import Doctor
from .launch.ending import goodbye_after
from .launch.record import Record
from .launch.script import Script
from .protocol.tokens import read_token
from .saved.reading import open_stop
from .saved.runs import files_in_the_way, is_recording
from .schema.paths import on_this_machine

_ENTRY = "import sys; from tb_debugger_plugin.cli import main; sys.exit(main())"
# DeepSpeed and torch.distributed.launch put one of these ahead of all other arguments, and mean it for the script.
_RANK_FLAGS = ("--local_rank=", "--local-rank=")
_REPORT = "tb-debugger-report.json"
_NO_FLAGS = ("command", "module", "script")


def main() -> int:
    options, script = _parse(sys.argv[1:])
    if options.command == "diff":
        from .launch.diff import diff  # A training program has no use for what this imports.

        return diff(options.a, options.b, options.tolerance, options.report, options.open, options.port)
    if script is None:
        return _open(options.stop, options.port)
    Attachment.is_launched = True
    script.prepare()
    lightning.launch_ranks_with(lambda: [sys.executable, "-c", _ENTRY, options.command, *_flags_for_ranks(options)])
    if options.command == "record":
        return Record(options.out, options.steps, script).run()
    if options.command == "doctor":
        return Doctor(Path(_REPORT).absolute(), options.findings, options.steps).run(script)
    faults = options_from(
        options.break_on, options.on_fault, options.save, options.trace_ops, options.report, options.spike_sensitivity
    )
    if options.command == "run":
        return _run(options, faults, script)
    return Check(faults, options.findings, options.strict).run(script)


def _flags_for_ranks(options: argparse.Namespace) -> list[str]:
    if options.command == "record":
        return [f"--out={options.out}", f"--steps={options.steps.start}:{options.steps.stop}"]
    given = {name: ",".join(each) if name == "break_on" and each else each for name, each in vars(options).items()}
    flags = {f"--{name.replace('_', '-')}": each for name, each in given.items() if name not in _NO_FLAGS and each}
    return [flag if each is True else f"{flag}={each}" for flag, each in flags.items()]


def _output_file(name: str) -> Path:
    """Return the path of a file to write. It is made absolute, since the script may change its working directory."""
    name = on_this_machine(name)  # No shell does that in `--report=~/r.json`.
    if os.path.isdir(name) or not Path(name).parent.is_dir():
        raise argparse.ArgumentTypeError(f"must name a file in a folder that exists, not {name!r}")
    return Path(name).absolute()


def _steps(text: str) -> range:
    found = re.fullmatch(r"(?:([0-9]{1,15}):)?([0-9]{1,15})", text)
    if not (steps := range(int(found[1] or 0), int(found[2])) if found else None):
        raise ValueError(f"must be a number of steps from 1 up, or a range such as 100:103, not {text!r}")
    return steps


def _updates(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text) or not int(text):
        raise ValueError(f"must be a number of updates from 1 up, not {text!r}")
    return int(text)


def _recording_folder(name: str) -> Path:
    folder = folder_from(name, "a recording")
    if in_the_way := files_in_the_way(folder):
        what = "a recording" if is_recording(folder) else f"a file named {in_the_way[0]}"
        raise ValueError(f"{folder} holds {what} already, which would be lost: remove it, or name another folder")
    return folder


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ValueError(f"must be a relative error from 0 up, such as 1e-3, not {text!r}")


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 65535:
        raise ValueError(f"must be a port from 1 to 65535, or 0 for any that is free, not {text!r}")
    return int(text)


def _checked(convert: Callable[[str], object]) -> Callable[[str], object]:
    """Make an argument's type of a function. argparse prints no other error's message than its own."""

    def converted(given: str) -> object:
        try:
            return convert(given)
        except ValueError as error:
            reason = re.sub("^(break_on|save|spike_sensitivity) ", "", str(error))
            raise argparse.ArgumentTypeError(for_terminal(reason)) from None

    return converted


def _option(
    command: argparse.ArgumentParser, usage: str, convert: Callable[[str], object], text: str, **more: Any
) -> None:
    """Add an option that takes a value, as in `--save DIR`."""
    flag, metavar = usage.split()
    command.add_argument(flag, metavar=metavar, type=_checked(convert), help=text, **more)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tb-debugger", description="Run an unchanged training script, debugged.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="attach the script to TensorBoard's Debugger tab")
    run.add_argument("--address", metavar="HOST:PORT", help=f"default: {DEFAULT_ADDRESS}, started if need be")
    run.add_argument("--no-wait", action="store_true", help="do not pause at the first step")
    run.set_defaults(report=None)
    check = commands.add_parser("check", help="stop at the first NaN or Inf, report its origin and exit with 3")
    _option(check, "--report FILE", _output_file, "default: %(default)s", default=_REPORT)
    doctor = commands.add_parser("doctor", help="say why the model does not learn, from its first updates")
    _option(doctor, "--steps N", _updates, "end the script after so many updates; default: %(default)s", default=20)
    for command in (check, doctor):
        _option(command, "--findings FILE", _output_file, "write findings and gaps there as JSON")
    check.add_argument("--strict", action="store_true", help="exit with 4 after a finding or a gap")
    check.set_defaults(on_fault="exit")
    for command, action in ((run, "pause"), (check, "exit")):
        text = "what is a fault from the start: nonfinite, spike, exception, or several with commas between"
        _option(command, "--break-on KINDS", kinds_from, text, action="extend")
        text = "above 1, smaller jumps count as spikes; default: 1"
        _option(command, "--spike-sensitivity N", sensitivity_from, text, default=1.0)
        command.add_argument("--on-fault", choices=ACTIONS, help=f"what follows a fault; default: {action}")
        _option(command, "--save DIR", folder_from, "save each fault's stop there")
        text = "watch every PyTorch op, in place of replaying the bad step"
        command.add_argument("--trace-ops", action="store_true", help=text)
    record = commands.add_parser("record", help="record the script's first steps for diff, and then end it")
    _option(record, "--out DIR", _recording_folder, "write the recording there", required=True)
    text = "the first N steps, or a range such as 100:103 for steps 100, 101 and 102; default: %(default)s"
    _option(record, "--steps N", _steps, text, default="3")
    for command in (run, check, doctor, record):
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
        command.add_argument("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")
    opening = commands.add_parser("open", help="show a saved stop in TensorBoard's Debugger tab")
    opening.add_argument("stop", metavar="SAVED_STOP", help="a saved stop, or a folder of them")
    diff = commands.add_parser("diff", help="name the first tensor that differs in two recordings, and exit with 3")
    _option(diff, "--report FILE", _output_file, "also write the answer there as JSON")
    diff.add_argument("--open", action="store_true", help="also show the two runs in TensorBoard's Debugger tab")
    text = "the relative error that a layer may add; 0 asks for identical numbers; default: what its dtype explains"
    _option(diff, "--tolerance ERROR", _tolerance, text)
    folder = _checked(on_this_machine)
    diff.add_argument("a", metavar="DIR_A", type=folder, help="the recording of the run that you trust")
    diff.add_argument("b", metavar="DIR_B", type=folder, help="the recording of the run in question")
    for command in (opening, diff):
        _option(command, "--port PORT", _port, "TensorBoard's web port; default: the first free one from 6006 on")
    return parser


def _parse(argv: list[str]) -> tuple[argparse.Namespace, Script | None]:
    parser = _parser()
    rank_flags = list(itertools.takewhile(lambda word: word.startswith(_RANK_FLAGS), argv))
    options = parser.parse_args(argv[len(rank_flags) :])
    if options.command == "diff" and options.port is not None and not options.open:
        parser.error("--port is for the tab, so it needs --open")
    if options.command in ("open", "diff"):
        return options, None
    is_module = options.module is not None
    # argparse swallows a `--`, so the script's own arguments are cut from the command line itself.
    words = argv[argv.index("-m") + 1 :] if is_module and "-m" in argv else options.script
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        parser.error("give a script to run, or -m and a module")
    if not is_module and not os.path.exists(words[0]):
        parser.error(f"can't open file {words[0]!r}: No such file or directory")
    if options.command == "check" and options.findings == options.report:
        parser.error("--findings and --report must name different files")
    if options.command == "doctor" and options.findings == Path(_REPORT).absolute():
        parser.error(f"--findings must not name {_REPORT}, which is for a fault's report")
    return options, Script(words[0], is_module, [*rank_flags, *words[1:]])


def _open(path: str, port: int | None) -> int:
    try:
        return board.show_saved(open_stop(path), port)
    except (ValueError, OSError) as error:
        warn(str(error))
        return 2


def _run(options: argparse.Namespace, faults: FaultOptions, script: Script) -> int:
    attachment = Attachment(faults)
    try:
        target, started = Target(options.address or DEFAULT_ADDRESS, read_token()), None
        if options.address is None:
            port, started = board.find_or_start(target.port, faults.save)
            target = Target(f"localhost:{port}", target.token)
            options.address = target.address  # The ranks that Lightning launches are given it.
        attachment.connect(target, wait=not options.no_wait)
    except (ValueError, ConnectionError) as error:
        warn(str(error))
        return 2
    if options.no_wait and attachment.conversation and attachment.conversation.tab_url:
        warn(f"attached; the Debugger tab is at {attachment.conversation.tab_url}")
    attachment.start(watches_ending=False)

    def note_ending(error: BaseException | None) -> None:
        attachment.ending = goodbye_after(error)
        attachment.program_ended(error)
        if started:
            started.is_kept = attachment.ending.status == "failed" and not isinstance(error, KeyboardInterrupt)
        has_bad_output = attachment.session.faults.outputs.standing  # That fault has let the script run to its end.
        if has_bad_output and faults.on_fault == "exit" and attachment.ending.status != "failed":
            raise FaultExit(FOUND_FAULT)

    return script.run(note_ending)
