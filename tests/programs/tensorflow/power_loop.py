"""A graph's loop over a plain function, with no model."""

import tensorflow as tf

import tb_debugger_plugin as tbdbg


def grown(x):
    return x * 3


@tf.function
def power(x):
    for _ in tf.range(3):
        x = grown(x)
    return x


tbdbg.breakpoint()
print(int(power(tf.constant(2))))
