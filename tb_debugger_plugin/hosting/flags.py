"""The flags that the plugin adds to TensorBoard."""

import argparse
import atexit
import os
import re
import shutil
import tempfile
from typing import Any

from tensorboard.plugins.base_plugin import FlagsError

from ..protocol import tokens
from ..protocol.peers import is_loopback
from ..schema.paths import is_url, on_this_machine

NO_PORT = -1


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("debugger plugin").add_argument
    add("--debugger_port", metavar="PORT", type=int, default=NO_PORT, help="Port that training programs attach to.")
    add(
        "--debugger_data_server_grpc_port",
        metavar="PORT",
        type=int,
        default=NO_PORT,
        help="Port that only collects DebugNumericSummary values, for health pills in Graphs. It never pauses.",
    )
    add("--debugger_memory_mb", metavar="MB", type=int, default=1024, help="Memory for tensor history (default 1024).")
    add(
        "--debugger_host",
        metavar="ADDRESS",
        default="localhost",
        help=f"Address that the port listens on. Beyond loopback it needs a token, in ${tokens.VARIABLE} or a file.",
    )
    add("--debugger_token_file", metavar="FILE", help="File with the token that programs must know.")
    add(
        "--debugger_allow_stock_client",
        action="store_true",
        help="Let in TensorFlow's stock client, which has no token. Beyond loopback, that lets in anyone.",
    )
    add(
        "--debugger_allowed_hosts",
        metavar="HOSTS",
        default="",
        help="Comma-separated host names of proxies in front of TensorBoard. A leading dot matches subdomains.",
    )
    add(
        "--debugger_stops",
        metavar="PATH",
        help="A folder of saved stops to list besides those beneath --logdir, or one for the tab to open at.",
    )
    # These two are private. `tb-debugger diff --open` passes them.
    add("--debugger_compare", nargs=2, help=argparse.SUPPRESS)
    add("--debugger_tolerance", type=float, help=argparse.SUPPRESS)
    _make_logdir_optional(parser)


def _make_logdir_optional(parser: argparse.ArgumentParser) -> None:
    """Supply a scratch --logdir. TensorBoard's core refuses a missing one before any plugin's `fix_flags` runs."""
    parse = parser.parse_known_args

    def parse_with_logdir(*args: Any, **kwargs: Any) -> Any:
        flags, rest = parse(*args, **kwargs)
        sources = ("logdir", "logdir_spec", "db", "grpc_data_provider", "inspect")
        flags.debugger_scratch_logdir = port_of(flags) != NO_PORT and not any(getattr(flags, s, "") for s in sources)
        if flags.debugger_scratch_logdir:
            flags.logdir = tempfile.mkdtemp(prefix="tb-debugger-")
            atexit.register(shutil.rmtree, flags.logdir, ignore_errors=True)
        return flags, rest

    parser.parse_known_args = parse_with_logdir  # type: ignore[method-assign]


def port_of(flags: argparse.Namespace) -> int:
    return int(flags.debugger_data_server_grpc_port if flags.debugger_port == NO_PORT else flags.debugger_port)


def folders_with_stops(flags: argparse.Namespace) -> list[str]:
    """Return the folders to search for saved stops: each log directory that is on this machine."""
    specs = (flags.logdir_spec or "").split(",")
    named = [each if os.path.splitdrive(each)[0] else re.sub(r"^[^:/]+:(?!//)", "", each) for each in specs]
    logdir = "" if getattr(flags, "debugger_scratch_logdir", False) else flags.logdir
    return [each for each in (logdir, *named) if each and not is_url(each)]


def check(flags: argparse.Namespace) -> None:
    if NO_PORT not in (flags.debugger_port, flags.debugger_data_server_grpc_port):
        raise FlagsError("--debugger_port and --debugger_data_server_grpc_port exclude each other: give one.")
    if not NO_PORT <= port_of(flags) <= 65535:
        raise FlagsError(f"The debugger's port must be from 0 to 65535, not {port_of(flags)}.")
    if flags.debugger_memory_mb < 1:
        raise FlagsError(f"--debugger_memory_mb must be 1 or more, not {flags.debugger_memory_mb}.")
    try:
        on_this_machine(flags.debugger_stops or "")
    except ValueError as error:
        raise FlagsError(f"--debugger_stops: {error}") from None
    if port_of(flags) == NO_PORT and not flags.debugger_token_file:
        return
    try:
        token = tokens.read_token(flags.debugger_token_file)
    except ValueError as error:
        raise FlagsError(str(error)) from None
    is_open = port_of(flags) != NO_PORT and not is_loopback(flags.debugger_host)
    if is_open and not token and not flags.debugger_allow_stock_client:
        raise FlagsError(
            f"--debugger_host {flags.debugger_host} opens the debugger's port to other machines, so it needs a "
            f"token: set {tokens.VARIABLE} or --debugger_token_file. For TensorFlow's stock client, which cannot "
            "send one, add --debugger_allow_stock_client."
        )
