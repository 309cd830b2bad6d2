"""Two steps, a line of input, and then an exception.

With `--slow-save`, saving a stop reports its progress and then waits for a line of input too.
"""

import sys

import numpy as np

import tb_debugger_plugin as tbdbg

if "--slow-save" in sys.argv:
    from tb_debugger_plugin.agent.stops import saving

    report = saving._Progress.report

    def report_and_wait(self, written):
        report(self, 0)
        input()

    saving._Progress.report = report_and_wait

for step in range(2):
    tbdbg.watch("x", np.full(3, step))
    tbdbg.step()
print("reading a line")
input()
raise KeyError("no such column")
