"""Fits that fail in step 3, on any backend: `restored_fit.py save|restore WAY...` prints its results as JSON.

`save` leaves a stop in `stops/WAY`, and `restore` runs that stop's batch on a fresh model.
"""

import json
import sys

import keras
import numpy as np
from kinked import Faults, network, spoiled, state_of

import tb_debugger_plugin as tbdbg

COMPILE_OPTIONS = {
    "default": {},
    "eager": {"run_eagerly": True},
    "many": {"steps_per_execution": 2},
    "xla": {"jit_compile": True},
}


class Log(keras.callbacks.Callback):
    def __init__(self):
        self.losses = []
        self.states = []

    def on_train_batch_end(self, batch, logs):
        self.losses.append(float(logs["loss"]))
        self.model.reset_metrics()
        self.states.append(state_of(self.model, self.model.optimizer))


def fit(way):
    model = network()
    log = Log()
    model.compile(keras.optimizers.Adam(0.01), "mse", **COMPILE_OPTIONS[way])
    weights = np.linspace(1, 2, 44)
    model.fit(*spoiled(27), sample_weight=weights, batch_size=8, shuffle=False, verbose=0, callbacks=[log])
    return log


def save(*ways):
    faults = Faults()
    plain = None
    for way in ways:
        if plain is None or way == "xla":  # XLA draws other dropout masks.
            plain = fit(way)
        faults.catch(way, fit, way)
        faults[way]["plain"] = {"loss": plain.losses[3], "state": plain.states[2]}
    return faults


def restore(*ways):
    # After these, models and optimizers get other names than the saved ones had.
    network()
    keras.optimizers.Adam()
    results = {}
    for way in ways:
        model = network(seed=5)
        model.compile(keras.optimizers.Adam(), "mse", jit_compile=way == "xla")
        batch = tbdbg.load(f"stops/{way}").restore(model, model.optimizer)
        state = state_of(model, model.optimizer)
        loss = model.train_on_batch(batch["input"], batch["labels"], batch["labels.1"])
        results[way] = {"loss": float(loss), "state": state}
    return results


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
