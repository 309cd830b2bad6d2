"""A small convolutional network on handwritten digits, in TensorFlow 1 style, with a planted bug.

The hand-written cross-entropy takes the log of a softmax. Once the network is sure of itself a
probability rounds to 0, and the loss is no longer a number.

    tensorboard --debugger_port 6064
    python demos/session_digits.py --address localhost:6064
"""

import tensorflow.compat.v1 as tf
from digits import batches, parse_arguments
from tensorflow.python import debug as tf_debug

arguments = parse_arguments(__doc__, address="localhost:6064")
tf.disable_v2_behavior()
tf.set_random_seed(0)

images = tf.placeholder(tf.float32, [None, 8, 8, 1], name="images")
labels = tf.placeholder(tf.int64, [None], name="labels")


def layer(name, inputs, shape, combine):
    with tf.variable_scope(name):
        kernel = tf.get_variable("kernel", shape)
        bias = tf.get_variable("bias", shape[-1:], initializer=tf.zeros_initializer())
        return tf.add(combine(inputs, kernel), bias, name="output")


def convolve(inputs, kernel):
    return tf.nn.conv2d(inputs, kernel, strides=1, padding="SAME")


hidden = tf.nn.relu(layer("conv1", images, [3, 3, 1, 8], convolve), name="relu1")
hidden = tf.nn.relu(layer("conv2", hidden, [3, 3, 8, 16], convolve), name="relu2")
logits = layer("dense", tf.reshape(hidden, [-1, 8 * 8 * 16]), [8 * 8 * 16, 10], tf.matmul)

with tf.name_scope("loss"):
    probabilities = tf.nn.softmax(logits, name="probabilities")
    log_probabilities = tf.nn.log_softmax(logits) if arguments.fixed else tf.log(probabilities)
    loss = -tf.reduce_mean(tf.reduce_sum(tf.one_hot(labels, 10) * log_probabilities, axis=1), name="mean")
train = tf.train.AdamOptimizer(0.03).minimize(loss, name="train")

session = tf.Session()
session.run(tf.global_variables_initializer())
session = tf_debug.TensorBoardDebugWrapperSession(session, arguments.address)
for step, (batch, answers) in enumerate(batches(arguments.steps)):
    value, _ = session.run([loss, train], {images: batch[..., None], labels: answers})
    if step % 20 == 0:
        print(f"step {step}: loss {value:.4f}", flush=True)
