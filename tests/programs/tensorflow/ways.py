"""The ways to run a step, by the names that programs take as arguments."""

import tensorflow as tf

# Decorators for a step of a custom loop.
WRAPS = {"eager": lambda step: step, "graph": tf.function, "xla": tf.function(jit_compile=True)}
# Arguments for `Model.compile`.
COMPILE_OPTIONS = {
    "eager": {"run_eagerly": True},
    "graph": {},
    "xla": {"jit_compile": True},
    "four_steps_a_call": {"steps_per_execution": 4},
    "two_xla_steps_a_call": {"steps_per_execution": 2, "jit_compile": True},
}
