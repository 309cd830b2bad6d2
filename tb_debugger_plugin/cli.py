"""This is the `tb-debugger` command."""

import argparse
import atexit
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from .adapters import lightning
from .agent.console import warn
from .agent.faults import election, report
from .agent.faults.diagnosis import Fault
from .agent.uplink.connection import Target
from .api import DEFAULT_ADDRESS
from .launch.attachment import Attachment
from .launch.ending import goodbye_after
from .launch.script import Script
from .protocol.tokens import read_token

FOUND_NONFINITE = 3
_START_SECONDS = 120
_ENTRY = "import sys; from tb_debugger_plugin.cli import main; sys.exit(main())"


class _NonFinite(BaseException):
    """It is no Exception, so that a script's `except Exception` does not swallow it."""


def main() -> int:
    options, script = _parse(sys.argv[1:])
    Attachment.is_launched = True
    script.prepare()
    lightning.launch_ranks_with([sys.executable, "-c", _ENTRY, options.command, *_flags_for_ranks(options)])
    return _run(options, script) if options.command == "run" else _Check(Path(options.report).absolute()).run(script)


def _flags_for_ranks(options: argparse.Namespace) -> list[str]:
    if options.command == "check":
        return [f"--report={Path(options.report).absolute()}"]
    flags = {"--no-wait": options.no_wait, f"--break-on={options.break_on}": options.break_on}
    return [f"--address={options.address or DEFAULT_ADDRESS}", *(flag for flag, given in flags.items() if given)]


def _parse(argv: list[str]) -> tuple[argparse.Namespace, Script]:
    parser = argparse.ArgumentParser(prog="tb-debugger", description="Run an unchanged training script, debugged.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="attach the script to TensorBoard's Debugger tab")
    run.add_argument("--address", metavar="HOST:PORT", help=f"default: {DEFAULT_ADDRESS}, started if need be")
    run.add_argument("--no-wait", action="store_true", help="do not pause at the first step")
    run.add_argument("--break-on", choices=["nonfinite"], help="arm Run until NaN from the start")
    check = commands.add_parser("check", help="stop at the first NaN or Inf, report its origin and exit with 3")
    check.add_argument("--report", metavar="FILE", default="tb-debugger-report.json", help="default: %(default)s")
    for command in (run, check):
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
        command.add_argument("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")
    options = parser.parse_args(argv)
    is_module = options.module is not None
    # argparse swallows a `--`, so the script's own arguments are cut from the command line itself.
    words = argv[argv.index("-m") + 1 :] if is_module and "-m" in argv else options.script
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        parser.error("give a script to run, or -m and a module")
    if not is_module and not os.path.exists(words[0]):
        parser.error(f"can't open file {words[0]!r}: No such file or directory")
    if options.command == "check" and (os.path.isdir(options.report) or not Path(options.report).parent.is_dir()):
        parser.error(f"--report must name a file in a folder that exists, not {options.report!r}")
    return options, Script(words[0], is_module, words[1:])


def _run(options: argparse.Namespace, script: Script) -> int:
    attachment = Attachment(until_nan=options.break_on is not None)
    try:
        target = Target(options.address or DEFAULT_ADDRESS, read_token())
        if options.address is None and not _is_listening(target):
            _start_tensorboard(target)
        attachment.connect(target, wait=not options.no_wait)
    except (ValueError, ConnectionError) as error:
        warn(str(error))
        return 2
    if options.no_wait and attachment.conversation and attachment.conversation.tab_url:
        warn(f"attached; the Debugger tab is at {attachment.conversation.tab_url}")
    attachment.start()

    def note_ending(error: BaseException) -> None:
        attachment.ending = goodbye_after(error)

    return script.run(note_ending)


def _is_listening(target: Target) -> bool:
    host, _, port = target.address.rpartition(":")
    with suppress(OSError), socket.create_connection((host, int(port)), timeout=1):
        return True
    return False


def _start_tensorboard(target: Target) -> None:
    """It lives as long as this process: it exits when its standard input closes, even after a kill."""
    with socket.socket() as probe:
        probe.bind(("localhost", 0 if _is_listening(Target("localhost:6006")) else 6006))
        web_port = probe.getsockname()[1]
    code = (
        "import os, signal, sys, threading; sys.modules['tensorflow'] = None;"
        "threading.Thread(target=lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM)), daemon=True).start();"
        "from tensorboard.main import run_main; run_main()"
    )
    flags = [f"--debugger_port={target.address.rpartition(':')[2]}", f"--port={web_port}", "--load_fast=false"]
    with tempfile.TemporaryFile() as output:
        server = subprocess.Popen(
            [sys.executable, "-c", code, *flags], stdin=subprocess.PIPE, stdout=output, stderr=output
        )
        atexit.register(server.wait)
        atexit.register(server.terminate)
        deadline = time.monotonic() + _START_SECONDS
        while not (_is_listening(target) and _is_listening(Target(f"localhost:{web_port}"))):
            if server.poll() is not None and _is_listening(target):
                return  # Another rank of this job was quicker.
            if server.poll() is not None or time.monotonic() > deadline:
                output.seek(0)
                raise ConnectionError(f"TensorBoard did not start:\n{output.read().decode(errors='replace')}")
            time.sleep(0.05)


class _Check:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._found = False
        self._attachment = Attachment(until_nan=True, on_fault=self._stop)

    def run(self, script: Script) -> int:
        attachment = self._attachment
        attachment.start()
        try:
            status = script.run()
            with attachment.session.error_boundary:
                attachment.session.faults.check_losses()  # No update has followed these.
        except BaseException:
            if not self._found:
                self._tell_unchecked()
                raise
        if self._found:
            return FOUND_NONFINITE
        if not self._tell_unchecked() and status == 0:
            warn("no NaN or Inf reached a loss, a gradient or a weight.")
        return status

    def _tell_unchecked(self) -> bool:
        session = self._attachment.session
        gaps = list(session.gaps.values())
        if session.error_boundary.error:
            gaps.append("The debugger failed part of the way.")
        elif not session.faults.checks:
            gaps.append("It saw no gradient computed in TensorFlow 2, Keras 3 or PyTorch in this process.")
        if gaps:
            warn(" ".join(["this run was not checked in full.", *gaps]))
        return bool(gaps)

    def _stop(self, fault: Fault, step: int) -> None:
        session, origin = self._attachment.session, fault.origin
        if not self._found:
            self._found = True
            job = session.job
            with election.electing(self._path, job, step, origin.received) if job else nullcontext(True) as elected:
                if elected:
                    written = report.write(fault, step, self._path)  # First, in case stderr holds us up.
                    for line in (report.as_text(fault, step), *written):
                        warn(line)
                elif job:
                    warn(f"rank {job.rank} stops at step {step}; the rank where the {origin.born} was born reports it.")
        raise _NonFinite
