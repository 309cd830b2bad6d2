"""Renaming some of TensorFlow's and Keras's private names, one at a time. It prints what the adapters say of each."""

import inspect
import json
from contextlib import ExitStack
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import func_graph

from tb_debugger_plugin.adapters.keras import private as keras_private
from tb_debugger_plugin.adapters.tensorflow import private


def complaint():
    try:
        private.check_names()
        keras_private.check_names()
    except AttributeError as error:
        return str(error)


def with_an_attribute_of_instances_renamed(kind, name):
    def renamed(code):
        names = tuple(f"{each}2" if each == name else each for each in code.co_names)
        constants = tuple(renamed(each) if inspect.iscode(each) else each for each in code.co_consts)
        return code.replace(co_names=names, co_consts=constants)

    with ExitStack() as stack:
        for method in filter(inspect.isfunction, map(inspect.unwrap, vars(kind).values())):
            stack.callback(setattr, method, "__code__", method.__code__)
            method.__code__ = renamed(method.__code__)
        return complaint()


said = [complaint()]
assert context.context_safe() is None or not context.context()._initialized
assert keras.layers.Dense(1).name == "dense" and not keras_private.global_seed_states()
with mock.patch.dict(vars(func_graph)):
    del func_graph.func_graph_from_py_func
    said.append(complaint())
said.append(with_an_attribute_of_instances_renamed(keras_private.BaseOptimizer, "_trainable_variables"))
said.append(with_an_attribute_of_instances_renamed(private.PolymorphicFunction, "_function_cache"))


@tf.function
def square(z):
    z = z * z
    assert private.position_of(z.op) == private.tracing_graph().version
    return z


assert private.host_view(square(tf.constant(3.0))) == 9 and len(private.traces_of(square)) == 1
assert private.variable_dtype(tf.Variable(1.0).handle) == tf.float32.as_datatype_enum
keras.random.normal(())
tf.random.get_global_generator()
assert keras_private.global_seed_states() and private.global_generator()
print(json.dumps(said))
