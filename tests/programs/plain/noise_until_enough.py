"""A loop that watches noise until a file named `enough` exists."""

import os
import time

import numpy as np

import tb_debugger_plugin as tbdbg

while not os.path.exists("enough"):
    tbdbg.watch("noise", np.random.rand(8, 8))
    tbdbg.step()
    time.sleep(0.01)
