"""What tf_keras's loss scaler does: the gradient overflows, and the update is skipped.

The arguments are a class of tf_keras to make first, and optionally an address to attach to after that. Tests copy this
file next to their stand-in for tf_keras.
"""

import operator
import sys

import tensorflow as tf
import tf_keras

import tb_debugger_plugin as tbdbg

make = operator.attrgetter(sys.argv[1])(tf_keras)
if sys.argv[2:]:
    built_before = make()
    tbdbg.attach(sys.argv[2], wait=True, break_on="nonfinite")
else:
    make()
weight = tf.Variable(4.0, dtype=tf.float16)
for scale in (2.0**15, 1.0):
    with tf.GradientTape() as tape:
        loss = tf.cast(weight * weight, tf.float32) * scale
    if tf.math.is_finite(gradient := tape.gradient(loss, weight)):
        weight.assign_sub(gradient / 8)
print(float(weight))
