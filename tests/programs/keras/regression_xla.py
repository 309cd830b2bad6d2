"""The step of `regression_tape.py`, compiled by XLA."""

import regression_tape
import tensorflow as tf
from regression import print_result

train = tf.function(regression_tape.train, jit_compile=True)

if __name__ == "__main__":
    regression_tape.run_steps(train)
    print_result()
