"""A TensorFlow 1 script with Beholder's hook and gradient helper, which trains without end."""

import tensorflow.compat.v1 as tf

from tb_debugger_plugin import Beholder, BeholderHook

tf.disable_v2_behavior()
weight = tf.Variable([[1.0, 2.0]], name="weight")
gradients, train = Beholder.gradient_helper(tf.train.GradientDescentOptimizer(1.0), tf.reduce_sum(weight))
with tf.train.MonitoredSession(hooks=[BeholderHook("logs")]) as session:
    while True:
        assert session.run([gradients, train])[0][0].tolist() == [[1, 1]]
