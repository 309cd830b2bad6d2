"""This is the `tb-debugger` command."""

import argparse
import atexit
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from .adapters import lightning
from .agent.console import warn
from .agent.uplink.connection import Target
from .api import DEFAULT_ADDRESS
from .launch.attachment import Attachment
from .launch.check import Check
from .launch.ending import goodbye_after
from .launch.script import Script
from .protocol.tokens import read_token

_START_SECONDS = 120
_ENTRY = "import sys; from tb_debugger_plugin.cli import main; sys.exit(main())"


def main() -> int:
    options, script = _parse(sys.argv[1:])
    Attachment.is_launched = True
    script.prepare()
    lightning.launch_ranks_with([sys.executable, "-c", _ENTRY, options.command, *_flags_for_ranks(options)])
    if options.command == "run":
        return _run(options, script)
    return Check(options.report, options.findings, options.strict, options.trace_ops).run(script)


def _flags_for_ranks(options: argparse.Namespace) -> list[str]:
    flags = {"--trace-ops": options.trace_ops}
    if options.command == "check":
        flags |= {f"--report={options.report}": True, f"--findings={options.findings}": options.findings}
        flags["--strict"] = options.strict
    else:
        flags |= {"--no-wait": options.no_wait, f"--break-on={options.break_on}": options.break_on}
        flags[f"--address={options.address or DEFAULT_ADDRESS}"] = True
    return [flag for flag, given in flags.items() if given]


def _output_file(name: str) -> Path:
    """It is made absolute, since the script may change its working directory."""
    if os.path.isdir(name) or not Path(name).parent.is_dir():
        raise argparse.ArgumentTypeError(f"must name a file in a folder that exists, not {name!r}")
    return Path(name).absolute()


def _parse(argv: list[str]) -> tuple[argparse.Namespace, Script]:
    parser = argparse.ArgumentParser(prog="tb-debugger", description="Run an unchanged training script, debugged.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="attach the script to TensorBoard's Debugger tab")
    run.add_argument("--address", metavar="HOST:PORT", help=f"default: {DEFAULT_ADDRESS}, started if need be")
    run.add_argument("--no-wait", action="store_true", help="do not pause at the first step")
    run.add_argument("--break-on", choices=["nonfinite"], help="arm Run until NaN from the start")
    check = commands.add_parser("check", help="stop at the first NaN or Inf, report its origin and exit with 3")
    check.add_argument(
        "--report", metavar="FILE", type=_output_file, default="tb-debugger-report.json", help="default: %(default)s"
    )
    check.add_argument("--findings", metavar="FILE", type=_output_file, help="write findings and gaps there as JSON")
    check.add_argument("--strict", action="store_true", help="exit with 4 after a finding or a gap")
    for command in (run, check):
        command.add_argument(
            "--trace-ops", action="store_true", help="watch every PyTorch op, in place of replaying the bad step"
        )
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
    if options.command == "check" and options.findings == options.report:
        parser.error("--findings and --report must name different files")
    return options, Script(words[0], is_module, words[1:])


def _run(options: argparse.Namespace, script: Script) -> int:
    attachment = Attachment(until_nan=options.break_on is not None, traces_ops=options.trace_ops)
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

    def note_ending(error: BaseException | None) -> None:
        attachment.ending = goodbye_after(error)
        attachment.session.program_ended(error)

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
