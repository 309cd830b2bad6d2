"""A long loop that watches its own step number."""

import numpy as np

import tb_debugger_plugin as tbdbg

for step in range(1000):
    tbdbg.watch("counter", np.array([step]))
    tbdbg.step()
