"""torchrun for `--no-python tb-debugger` or `python`, with ranks that are forked and so need not import PyTorch again.

The store, the ranks' environment and the ending of all ranks when one fails are torchrun's own.
"""

import atexit
import runpy
import sys

from torch.distributed import run

from tb_debugger_plugin import cli


def rank(*command):
    sys.argv = list(command)
    if command[0] == "python":
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
        return
    try:
        status = cli.main()
    finally:
        atexit._run_exitfuncs()  # A child of multiprocessing would leave without them.
    if status:
        sys.exit(status)


config, command, arguments = run.config_from_args(run.parse_args(["--start-method=fork", *sys.argv[1:]]))
run.elastic_launch(config, rank)(command, *arguments)
