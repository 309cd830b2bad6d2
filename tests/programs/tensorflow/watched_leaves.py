"""Every kind of TensorFlow and Keras object, handed to `tbdbg.watch`: `watched_leaves.py eager|graph`."""

import sys

import keras
import tensorflow as tf
from ways import WRAPS

import tb_debugger_plugin as tbdbg


class Masked(tf.experimental.ExtensionType):
    values: tf.Tensor


variable = tf.Variable([1.0, 2.0])
weight = keras.Variable([3.0, 4.0])
constant = tf.constant(5.0)
symbolic = keras.Input((3,))
escaped = []
tf.function(lambda z: escaped.append(z + 1))(constant)
with tf.Graph().as_default():
    unbuilt = tf.compat.v1.Variable(1.0)


def watch_all():
    one = tf.identity(constant) / 5
    leaves = {
        "variable": variable,
        "weight": weight,
        "text": tf.strings.as_string(one, 0),
        "eight": tf.cast(one, tf.dtypes.experimental.float8_e5m2),
        "quantized": tf.quantization.quantize([one], 0, 1, tf.quint8).output,
        "constant": constant,
        "sparse": tf.SparseTensor([[0, 1], [0, 1]], [one, one], [1, 2]),
        "words": tf.SparseTensor([[1]], ["a"], [2]),
        "slices": tf.IndexedSlices(tf.stack([[one]]), tf.constant([1]), tf.constant([2, 1])),
        "vast": tf.SparseTensor([[0, 0]], [one], [1 << 30, 1 << 30]),
        "outside": tf.SparseTensor([[9]], [one], [2]),
        "ragged": tf.RaggedTensor.from_row_lengths([one, one, one], [1, 2]),
        "handle": variable.handle,
        "variant": tf.data.experimental.to_variant(tf.data.Dataset.range(2)),
        "array": tf.TensorArray(tf.float32, 1),
        "dataset": tf.data.Dataset.range(2).repeat(),
        "extension": Masked(one),
        "symbolic": symbolic,
        "escaped": escaped[0],
        "unbuilt": unbuilt,
        "layer": keras.layers.ReLU(),
        "none": None,
        "object": object(),
    }
    for name, leaf in leaves.items():
        assert tbdbg.watch(name, leaf) is leaf
    tbdbg.breakpoint()


WRAPS[sys.argv[1]](watch_all)()
