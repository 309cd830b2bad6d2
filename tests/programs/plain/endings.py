"""A script that ends in the way that its first argument names. A second is an address to attach to first."""

import contextlib
import sys

import tb_debugger_plugin as tbdbg

if sys.argv[2:]:
    tbdbg.attach(sys.argv[2])
match sys.argv[1].split("="):
    case ["exit", status]:
        sys.exit(int(status) if status.isdigit() else status)
    case ["raise"]:
        1 / 0
    case ["caught_exit"]:
        with contextlib.suppress(SystemExit):
            sys.exit(2)
    case unknown:
        raise ValueError(unknown)
