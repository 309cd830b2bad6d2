"""The regression trains unchecked, by `fit` or `xla` as the argument says, and then fails in three checked blocks."""

import json
import sys

import numpy as np

import tb_debugger_plugin as tbdbg

way = sys.argv.pop(1)

from regression import fit, model, x, y

if way == "xla":
    import tensorflow as tf
    from regression_tape import run_steps
    from regression_xla import train

    run_steps(train)
else:
    fit()

x[1, 2, 1] = -100
found = []
for _ in range(3):
    try:
        with tbdbg.check():
            if way == "xla":
                train(tf.constant(x[1]), tf.constant(y[1]))
            else:
                model.fit(x[1], y[1], verbose=0)
    except tbdbg.Fault as fault:
        found.append(fault.report["origin"]["source"])
print(json.dumps([found, bool(np.isfinite(model.get_weights()[0]).all())]))
