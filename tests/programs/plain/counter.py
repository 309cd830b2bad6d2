"""A loop without end that watches the number of its step."""

import itertools
import time

import numpy as np

import tb_debugger_plugin as tbdbg

for step in itertools.count():
    tbdbg.watch("counter", np.array(step))
    tbdbg.step()
    time.sleep(0.005)
