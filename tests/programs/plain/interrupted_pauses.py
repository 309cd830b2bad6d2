"""Twenty pauses, each of which swallows a Ctrl-C and says so if it is released."""

import numpy as np

import tb_debugger_plugin as tbdbg

for attempt in range(20):
    try:
        tbdbg.watch("attempt", np.array(attempt))
        tbdbg.breakpoint()
        print("released")
    except KeyboardInterrupt:
        pass
