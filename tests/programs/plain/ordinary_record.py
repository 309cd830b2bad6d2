"""The options and data of the ordinary jobs, and the record that each keeps of every batch.

A job has the layers `hidden` and `head`, and prints its record as JSON at the end. The frameworks' folders link to this
file. Options: seed=N, parts=BATCHES_IN_A_STEP, optimizers=1|2, resumed=STEPS, sloppy=0|1, compiled=0|1.
"""

import sys
import traceback

import numpy as np

EPOCHS = 3
STEPS_PER_EPOCH = 3

options = {"seed": 0, "parts": 1, "optimizers": 1, "resumed": 0, "sloppy": 0, "compiled": 0}
options |= {name: int(value) for name, value in (each.split("=") for each in sys.argv[1:])}
parts = options["parts"]
rng = np.random.default_rng(options["seed"])


def draw(*shape):
    return rng.normal(size=shape).astype("float32")


train_x, train_y = draw(STEPS_PER_EPOCH * parts, 4, 3), draw(STEPS_PER_EPOCH * parts, 4, 1)
valid_x, valid_y = draw(3, 2, 3), draw(3, 2, 1)
first, second = draw(3, 5) / 2, draw(5, 1) / 2
record = []
position = {"step": 0, "part": 0, "batch": 0}


def note(x, y, weights, training):
    """Work out with NumPy what the next batch will compute, and note the job's frames above the caller's."""
    weight, head = weights
    job = sys.modules["__main__"].__file__
    frames = [each.lineno for each in traceback.extract_stack() if each.filename == job][:-1]
    values = {"input": x, "labels": y, "hidden": x @ weight, "weight": weight}
    values["loss"] = np.mean((x @ weight @ head - y) ** 2)
    moment = [position["step"], None if training else position["batch"], position["part"]]
    record.append({"moment": moment, "frames": frames, "values": {k: v.tolist() for k, v in values.items()}})
    if training:
        done, position["part"] = divmod(position["part"] + 1, parts)
        position.update(step=position["step"] + done, batch=0)
    else:
        position["batch"] += 1
