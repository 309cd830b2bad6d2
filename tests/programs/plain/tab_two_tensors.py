"""A long loop that watches two tensors in one block."""

import numpy as np

import tb_debugger_plugin as tbdbg

for step in range(1000):
    tbdbg.watch("block/first", np.full(3, step))
    tbdbg.watch("block/second", np.full(3, 2 * step))
    tbdbg.step()
