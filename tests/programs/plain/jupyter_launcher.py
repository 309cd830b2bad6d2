"""TensorBoard started as Jupyter starts it, with the debugger port `sys.argv[1]`. It prints the port that is served."""

import json
import os
import signal
import sys
import urllib.request

from tensorboard import manager

info = manager.start(["--logdir", "logs", "--debugger_port", sys.argv[1]]).info
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
reply = opener.open(f"http://localhost:{info.port}/data/plugin/debugger/debugger_grpc_host_port")
print(json.load(reply)["port"])
os.kill(info.pid, signal.SIGTERM)
