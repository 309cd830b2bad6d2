"""A loop that watches a small and a large array, and ends once a file named `go` exists. Tests copy this file."""

import argparse
import os
import time

import numpy as np

import tb_debugger_plugin as tbdbg

parser = argparse.ArgumentParser()
parser.add_argument("--attach", metavar="ADDRESS", help="attach without waiting")
parser.add_argument("--print-steps", action="store_true")
parser.add_argument("--raise-at", type=int, metavar="STEP")
parser.add_argument("--break-debugger", action="store_true")
options = parser.parse_args()

if options.attach:
    tbdbg.attach(options.attach, wait=False)
    print("running")
if options.break_debugger:
    from tb_debugger_plugin.agent.session import Session

    Session.tensor_computed = None

large = np.arange(6_000_000, dtype="float32")
step = 0
while step < 3 or not os.path.exists("go"):
    tbdbg.watch("small", np.full(3, step))
    tbdbg.watch("large", large)
    if step == options.raise_at:
        raise ZeroDivisionError
    tbdbg.step()
    step += 1
    if options.print_steps:
        print("step", step)
    time.sleep(0.01)
print(int(large[-1]))
