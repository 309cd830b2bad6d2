"""torchrun for `--no-python tb-debugger ...`, with ranks that are forked and so need not import PyTorch again.

The store, the ranks' environment and the ending of all ranks when one fails are torchrun's own.
"""

import atexit
import sys

from torch.distributed import run

from tb_debugger_plugin import cli


def rank(*command):
    sys.argv = list(command)
    try:
        status = cli.main()
    finally:
        atexit._run_exitfuncs()  # A child of multiprocessing would leave without them.
    if status:
        sys.exit(status)


config, command, arguments = run.config_from_args(run.parse_args(["--start-method=fork", *sys.argv[1:]]))
run.elastic_launch(config, rank)(command, *arguments)
