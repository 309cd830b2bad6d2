"""Causal and padded attention. It prints Keras's own scores, attaches to `sys.argv[1]` and trains without end."""

import json
import sys

import keras
import numpy as np

import tb_debugger_plugin as tbdbg

keras.utils.set_random_seed(0)
tokens = keras.Input((5,), dtype="int32")
x = keras.layers.Embedding(9, 8, embeddings_initializer=keras.initializers.RandomNormal(stddev=2), name="e")(tokens)
masked = keras.layers.Embedding(9, 8, mask_zero=True, embeddings_initializer="he_normal", name="m")(tokens)
causal, padded = (keras.layers.MultiHeadAttention(2, 3, name=name) for name in ("causal", "padded"))
outputs = [causal(x, x, use_causal_mask=True), padded(x, masked)]
model = keras.Model(tokens, keras.layers.Add()(outputs))
data = np.array([[1, 2, 3, 0, 0], [4, 5, 6, 7, 8], [3, 3, 1, 2, 0]], "int32")
x, masked = (model.get_layer(name)(data) for name in "em")
scores = [causal(x, x, use_causal_mask=True, return_attention_scores=True)[1]]
scores += [padded(x, masked, return_attention_scores=True)[1]]
print(json.dumps([keras.ops.convert_to_numpy(each).tolist() for each in scores]))
model.compile(keras.optimizers.SGD(0.0), "mse")
tbdbg.attach(sys.argv[1])
model.fit(data, np.ones((3, 5, 8), "float32"), epochs=100_000, shuffle=False, verbose=0)
