"""A session of the stock client, attached to `sys.argv[1]`, that computes a large tensor without end."""

import sys

import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug

tf.disable_v2_behavior()
large = tf.range(tf.placeholder_with_default(6_000_000, []), name="large")
session = tf_debug.TensorBoardDebugWrapperSession(tf.Session(), sys.argv[1])
while True:
    session.run(large)
