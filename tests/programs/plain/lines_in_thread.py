"""A script that pauses, reloads a module, and calls it on a thread of its own."""

import importlib
import threading

import lines_halving

import tb_debugger_plugin as tbdbg

tbdbg.breakpoint()
importlib.reload(lines_halving)
worker = threading.Thread(target=lines_halving.halved, args=[9])
worker.start()
worker.join()
