"""A loop without end that gives a Beholder good and bad arrays, and a frame that grows once `taller` exists."""

import os
import sys
import time

import numpy as np

from tb_debugger_plugin import Beholder

beholder = Beholder(sys.argv[1] if sys.argv[1:] else "logs")
drawn = []


def frame():
    if not drawn:
        print("frame drawn")
        drawn.append(True)
    image = np.zeros((48 if os.path.exists("taller") else 32, 64, 3), "uint8")
    image[:, :32, 0], image[:, 32:, 2] = 255, step * 8 % 256
    return image


print("started")
for step in range(10**9):
    arrays = {"ramp": np.arange(4.0) * step, "empty": [], "ragged": [[1], [1, 2]], "words": ["a"], "thing": object()}
    beholder.update(arrays=arrays, frame=frame)
    time.sleep(0.005)
