"""Three steps that each watch one array."""

import numpy as np

import tb_debugger_plugin as tbdbg

for step in range(3):
    tbdbg.watch("x", np.full(3, step))
    tbdbg.step()
