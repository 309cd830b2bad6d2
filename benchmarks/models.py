"""The benchmark models, the same in Keras, PyTorch and JAX. Each `train_*` calls `after_step` for ever.

Ahead of that it gives `on_ready` a function that runs one forward pass.
"""

import functools

import numpy as np

INPUTS = {"mlp": (64, 784), "convnet": (128, 28, 28, 1), "transformer": (16, 64), "gpt2": (2, 128)}
INPUTS["gpt2_long"] = (4, 1024)
INPUTS |= dict.fromkeys(["deep", "deep_compiled"], (2, 16))


def batches(name):
    """Many, with random labels, so that the loss never reaches the denormal range and slows the arithmetic."""
    random, shape = np.random.default_rng(0), (64, *INPUTS[name])
    x = random.integers(1000, size=shape) if len(shape) == 3 and name != "mlp" else random.random(shape, "float32")
    return x, random.integers(10, size=shape[:2])


def train_torch(name, after_step, device="cpu", on_ready=id):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)

    class Mean(nn.Module):
        def forward(self, x):
            return x.mean(1)

    def gpt2():
        from transformers import GPT2Config, GPT2LMHeadModel

        return GPT2LMHeadModel(GPT2Config())

    def convolution(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)

    def encoder(width, layers, hidden):
        blocks = (nn.TransformerEncoderLayer(width, 4, hidden, batch_first=True) for _ in range(layers))
        return nn.Sequential(nn.Embedding(1000, width), *blocks, Mean(), nn.Linear(width, 10))

    model = {
        "mlp": lambda: nn.Sequential(
            nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 10)
        ),
        "convnet": lambda: nn.Sequential(
            *convolution(1, 32), *convolution(32, 64), nn.Flatten(), nn.Dropout(), nn.Linear(1600, 10)
        ),
        "transformer": lambda: encoder(128, 4, 512),
        "deep": lambda: encoder(32, 12, 64),
        "deep_compiled": lambda: torch.compile(encoder(32, 12, 64)),
        "gpt2": gpt2,
        "gpt2_long": gpt2,
    }[name]().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=name.startswith("deep") or None)
    inputs, labels = (torch.from_numpy(each).to(device) for each in batches(name))
    pairs = [(x.reshape(-1, 1, 28, 28) if name == "convnet" else x, y) for x, y in zip(inputs, labels, strict=True)]
    on_ready(lambda: model(pairs[0][0]))
    while True:
        for x, y in pairs:
            if name == "gpt2_long":
                with torch.autocast(device, torch.bfloat16):
                    loss = model(x, labels=x).loss
            else:
                loss = model(x, labels=x).loss if name == "gpt2" else nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_step()


def train_keras(name, after_step, on_ready=id):
    import keras
    import tensorflow as tf
    from keras import layers

    keras.utils.set_random_seed(0)

    def encoder(x):
        attended = layers.MultiHeadAttention(4, 32, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        widened = layers.Dropout(0.1)(layers.Dense(512, "relu")(x))
        return layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(128)(widened)))

    x = inputs = keras.Input(INPUTS[name][1:], dtype="int64" if name == "transformer" else "float32")
    if name == "mlp":
        x = layers.Dense(256, "relu")(layers.Dense(128, "relu")(x))
    elif name == "convnet":
        for filters in (32, 64):
            x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
        x = layers.Dropout(0.5)(layers.Flatten()(x))
    else:
        x = layers.Embedding(1000, 128)(x)
        for _ in range(4):
            x = encoder(x)
        x = layers.GlobalAveragePooling1D()(x)
    model = keras.Model(inputs, layers.Dense(10)(x))
    model.compile(keras.optimizers.Adam(1e-5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    class AfterStep(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            after_step()

    data = tf.data.Dataset.from_tensor_slices(batches(name)).repeat()
    forward, first = tf.function(lambda x: model(x, training=True)), tf.constant(batches(name)[0][0])
    on_ready(lambda: forward(first))
    model.fit(data, steps_per_epoch=10**9, shuffle=False, verbose=0, callbacks=[AfterStep()])


def train_jax(name, after_step, on_ready=id):
    """Flax Linen and Optax, with donated state. `after_step` is given a way to wait for the step."""
    import flax.linen as nn
    import jax
    import optax

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            if name == "mlp":
                x = nn.relu(nn.Dense(256)(nn.relu(nn.Dense(128)(x))))
            elif name == "convnet":
                for filters in (32, 64):
                    x = nn.max_pool(nn.relu(nn.Conv(filters, (3, 3), padding="VALID")(x)), (2, 2), (2, 2))
                x = nn.Dropout(0.5, deterministic=False)(x.reshape(len(x), -1))
            else:
                x, dropout = nn.Embed(1000, 128)(x), nn.Dropout(0.1, deterministic=False)
                for _ in range(4):
                    attended = nn.MultiHeadAttention(4, dropout_rate=0.1, deterministic=False)(x)
                    x = nn.LayerNorm()(x + dropout(attended))
                    x = nn.LayerNorm()(x + dropout(nn.Dense(128)(dropout(nn.relu(nn.Dense(512)(x))))))
                x = x.mean(1)
            return nn.Dense(10)(x)

    def loss_of(params, x, y, key):
        logits = Model().apply(params, x, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params, state, key, x, y):
        key, own = jax.random.split(key)
        loss, gradients = jax.value_and_grad(loss_of)(params, x, y, own)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, key, loss

    pairs, key = jax.device_put(list(zip(*batches(name), strict=True))), jax.random.key(0)
    optimizer, params = optax.adam(1e-5), jax.jit(Model().init)(key, pairs[0][0])
    state, forward = optimizer.init(params), jax.jit(loss_of)
    on_ready(lambda: forward(params, *pairs[0], key).block_until_ready())
    while True:
        for x, y in pairs:
            params, state, key, loss = train_step(params, state, key, x, y)
            after_step(loss.block_until_ready)


def train_session(address, after_step):
    """The MLP in TensorFlow 1 style, under the stock client."""
    import tensorflow.compat.v1 as tf
    from tensorflow.python import debug as tf_debug

    tf.disable_v2_behavior()
    x = inputs = tf.placeholder(tf.float32, INPUTS["mlp"])
    labels = tf.placeholder(tf.int64, INPUTS["mlp"][:1])
    for number, width in enumerate((128, 256, 10)):
        x = tf.nn.relu(x) if number else x
        x = x @ tf.get_variable(f"kernel{number}", (x.shape[1], width)) + tf.get_variable(f"bias{number}", (width,))
    train = tf.train.AdamOptimizer(1e-5).minimize(tf.losses.sparse_softmax_cross_entropy(labels, x))
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    session = tf_debug.TensorBoardDebugWrapperSession(session, address, send_traceback_and_source_code=False)
    data = list(zip(*batches("mlp"), strict=True))
    while True:
        for batch, answers in data:
            session.run(train, {inputs: batch, labels: answers})
            after_step()
