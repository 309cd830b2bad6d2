"""A loop to be run under pdb or coverage beside breakpoints on its lines."""

import argparse

import numpy as np

import tb_debugger_plugin as tbdbg

parser = argparse.ArgumentParser()
parser.add_argument("--attach", metavar="ADDRESS")
parser.add_argument("--pdb", action="store_true")
options = parser.parse_args()
if options.attach:
    tbdbg.attach(options.attach)


def scaled(x):
    doubled = 2 * x
    return doubled


for turn in range(3):
    tbdbg.watch("x", np.ones(2))
    total = scaled(turn)
    if turn == 1 and options.pdb:
        breakpoint()
    last = total
    tbdbg.step()
print("done")
