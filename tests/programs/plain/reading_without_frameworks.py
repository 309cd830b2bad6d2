"""A script that reads the stop in `stops` where no framework can be imported."""

import sys

sys.modules.update(torch=None, tensorflow=None, keras=None)

import tb_debugger_plugin as tbdbg

stop = tbdbg.load("stops")
print(stop.report["origin"]["op"], stop.batch["input"][2, 1], len(dict(stop.tensors)) > 5)
