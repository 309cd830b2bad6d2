"""More than the debugger can list. The first argument names the function to run, and the rest are passed to it."""

import sys

import numpy as np

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.tensors import limits


def too_many_tensors(logdir):
    # Beholder lists its arrays in one go, which is much quicker than a `watch` for each.
    beholder = tbdbg.Beholder(logdir)
    arrays = dict.fromkeys(map(str, range(limits.TENSORS_PER_PROGRAM + 1)), np.ones(1))
    while True:
        beholder.update(arrays=arrays)


def too_long_a_name():
    tbdbg.watch("x" * (limits.NAME_LENGTH + 1), np.ones(1))
    tbdbg.breakpoint()


globals()[sys.argv[1]](*sys.argv[2:])
