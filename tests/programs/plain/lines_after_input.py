"""A script that pauses, and then waits for a line of input ahead of its last statement."""

import tb_debugger_plugin as tbdbg

tbdbg.breakpoint()
print("reading")
input()
last = 1
