"""An endless Beholder in the log directory `sys.argv[1]`. Each line on stdin says which half of `halves` is lit."""

import sys
import threading
import time

import numpy as np

from tb_debugger_plugin import Beholder

lit = [0]


def read_halves():
    for line in sys.stdin:
        lit.append(int(line))


threading.Thread(target=read_halves, daemon=True).start()
beholder = Beholder(sys.argv[1])
while True:
    arrays = {
        "halves": np.eye(2)[[lit[-1]]],
        "broken": np.array([[np.nan, np.inf, -np.inf]]),
        "ragged": [[1], [2, 3]],
        "level": 5.0 + lit[-1],
    }
    beholder.update(arrays=arrays, frame=np.tile(np.uint8([10, 120, 240]), (4, 6, 1)))
    time.sleep(0.01)
