"""Graphs that run under TensorFlow's stock client.

The arguments are the debugger's address, the name of the function to run, and that function's own.
"""

import itertools
import json
import sys

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug
from tensorflow.python.framework import dtypes

tf.disable_v2_behavior()
address, case, *arguments = sys.argv[1:]
plain = tf.ConfigProto()
plain.graph_options.rewrite_options.disable_meta_optimizer = True
plain.graph_options.optimizer_options.opt_level = -1


def wrap(session=None, **options):
    return tf_debug.TensorBoardDebugWrapperSession(session or tf.Session(config=plain), address, **options)


def wrap_for_summaries(session):
    options = tf_debug.WatchOptions(debug_ops=["DebugNumericSummary"])
    return tf_debug.GrpcDebugWrapperSession(session, address, lambda *_: options)


def countdown(wrap=wrap):
    level = tf.placeholder(tf.float32, [], name="level")
    ramp = tf.multiply(level, tf.constant([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), name="ramp")
    logs = tf.log(ramp, name="logs")  # logs
    total = tf.Variable(0.0, name="total")
    add = tf.assign_add(total, tf.reduce_sum(logs), name="add")
    inner = tf.Session(config=plain)
    inner.run(total.initializer)
    session = wrap(inner)
    print(json.dumps([float(session.run(add, {level: each})) for each in (5, 4, 3, 2, 1, 0)]))


def summarized_countdown():
    countdown(wrap_for_summaries)


def forever(between_runs=lambda: None):
    x = tf.placeholder(tf.float32, [2, 3], name="x")
    y = tf.nn.relu(x, name="y")
    session = wrap(send_traceback_and_source_code=False)
    for step in itertools.count():
        session.run(y, {x: np.arange(6).reshape(2, 3) + step})
        print("ran", step)
        between_runs()


def a_run_for_each_line():
    forever(between_runs=input)


def every_dtype(*numeric):
    fetches = [
        tf.constant(np.array([1, 0]).astype(dtypes.as_dtype(name).as_numpy_dtype), name=name) for name in numeric
    ]
    fetches += [tf.constant([(1,), (0,)], kind, [2], kind.name) for kind in (tf.qint8, tf.quint8, tf.qint32)]
    fetches += [tf.constant([b"a\0", b""], name="text"), tf.zeros([0, 3], name="empty")]
    fetches += [tf.is_variable_initialized(tf.Variable([1.0], name="unset"))]
    fetches += [tf.Variable(1.0, name="handle", use_resource=True).initializer]
    fetches += [tf.range(2_500_000, dtype=tf.float32, name=name)[-1] for name in ("wide", "wider")]
    session = wrap()
    session.run(fetches)
    session.run(fetches[0])


def parallel_branches():
    x = tf.placeholder(tf.float32, [200, 200])
    branches = [tf.matmul(x, x + n, name=f"branch{n}") for n in range(6)]
    plain.inter_op_parallelism_threads = 6
    session = wrap()
    print(json.dumps([float(session.run(branches, {x: np.eye(200)})[5][0, 0]) for _ in range(20)]))


def worker(index, *workers):
    tf.train.Server({"worker": list(workers)}, "worker", int(index)).join()


def chief(first_worker):
    with tf.device("/job:worker/task:1"):
        counter = tf.Variable(0.0, name="counter")
        far = tf.assign_add(counter, 1.0, name="far")
    with tf.device("/job:worker/task:0"):
        near = tf.multiply(far, 10.0, name="near")
    creator = tf.train.ChiefSessionCreator(master=f"grpc://{first_worker}", config=plain)
    with tf.train.MonitoredSession(creator, [tf_debug.TensorBoardDebugHook(address)]) as session:
        print(json.dumps([float(session.run(near)) for _ in range(4)]))


def one_wide_tensor():
    wrap().run(tf.range(1_000_000, name="wide"))


def growing_graph():
    session = wrap()
    for step in range(7):
        session.run(tf.constant(step) + 1)  # grows


def twenty_thousand_ops():
    value = start = tf.placeholder(tf.float32, [2], name="start")
    for block in range(100):
        with tf.name_scope(f"block{block}"):
            for number in range(200):
                value = (tf.cos if number % 2 else tf.sin)(value, name=f"op{number}")
    wrap().run(value, {start: [0, 1]})


def health_pill(logdir):
    """Write the graph for the Graphs tab, and run it after a line of input."""
    values = tf.placeholder(tf.float32, [4], name="values")
    total = tf.reduce_sum(tf.log(values, name="logarithm"), name="total")
    tf.summary.FileWriter(logdir, tf.get_default_graph()).close()
    print("written")
    input()
    wrap_for_summaries(tf.Session()).run(total, {values: [-1, 0, 1, 2]})


globals()[case](*arguments)
