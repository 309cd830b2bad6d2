"""`tbdbg.watch` shows whatever TensorFlow or Keras object it can, and says why of any other."""

import pytest

LEAVES = """
import keras, numpy as np, tensorflow as tf, tb_debugger_plugin as tbdbg
class Masked(tf.experimental.ExtensionType):
    values: tf.Tensor
variable, weight, constant = tf.Variable([1.0, 2.0]), keras.Variable([3.0, 4.0]), tf.constant(5.0)
symbolic, escaped = keras.Input((3,)), []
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
"""
ANYWHERE = {"variable": [1, 2], "weight": [3, 4], "text": b"1", "eight": 1, "quantized": [255]}
ONLY_EAGERLY = {"constant": 5, "sparse": [[0, 2]], "words": [b"", b"a"], "slices": [[0], [1]]}
NOWHERE = "vast outside ragged handle variant array dataset extension symbolic escaped unbuilt layer none object"


@pytest.mark.parametrize(
    ("call", "shown"),
    [("watch_all()", ANYWHERE | ONLY_EAGERLY), ("tf.function(watch_all)()", ANYWHERE)],
    ids=["eager", "graph"],
)
def test_every_leaf_is_shown_or_has_a_notice(board, debug, call, shown):
    program = debug("tensorflow", LEAVES, call)
    board.next_stop()
    assert board.go("continue")["reason"] == "call"
    assert {name: board.value(name).tolist() for name in shown} == shown
    noticed = {text.split("'")[1] for text in board.state()["program"]["notices"]}
    assert noticed == {*NOWHERE.split(), *ONLY_EAGERLY} - set(shown)
    board.command("continue")
    program.finish()
