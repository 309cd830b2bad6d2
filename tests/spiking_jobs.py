"""Training scripts that go wrong without a NaN. Each reads `SEED` from the environment."""

from healthy_jobs import KERAS, TORCH

UNNORMALISED_BATCH = """
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
patterns = torch.rand(4, 1, 8, 8)

for step in range(60):
    labels = torch.randint(4, (32,))
    images = 0.2 * patterns[labels] + 0.8 * torch.rand(32, 1, 8, 8)
    if step == 30:
        images = images * 255
    update(optimizer, F.cross_entropy(model(images), labels))
"""

SENTINEL_TARGET = """
model = mlp(8, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
teacher = torch.randn(8, 1)

for step in range(700):
    x = torch.randn(64, 8)
    y = x @ teacher + 0.3 * torch.randn(64, 1)
    if step == 600:
        y[17] = 9999
    update(optimizer, F.mse_loss(model(x), y))
"""

SHUFFLED_LABELS = """
model = mlp(8, 5)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
teacher = torch.randn(8, 5)

for step in range(550):
    x = torch.randn(128, 8)
    labels = (x @ teacher).argmax(1)
    if step == 500:
        labels = labels[torch.randperm(128)]
    update(optimizer, F.cross_entropy(model(x), labels))
"""

LEARNING_RATE_JUMP = """
model = mlp(8, 5)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
teacher = torch.randn(8, 5)

for step in range(240):
    if step == 200:
        optimizer.param_groups[0]["lr"] = 1.0
    x = torch.randn(64, 8)
    update(optimizer, F.cross_entropy(model(x), (x @ teacher).argmax(1)))
"""

GRADIENT_SPIKE_WITH_A_CALM_LOSS = """
model = mlp(8, 4)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
teacher = torch.randn(8, 4)

for step in range(200):
    x = torch.randn(32, 8)
    predicted, truth = model(x), x @ teacher + torch.randn(32, 4)
    if step == 150:
        # The root below is all but vertical where an error is nearly 0.
        truth[3] = predicted[3].detach() + 1e-6
    update(optimizer, ((predicted - truth).abs().sum(1) + 1e-12).pow(0.25).mean())
"""

GPT_WITH_A_RISING_RATE_IN_BFLOAT16 = """
import transformers

sizes = dict(vocab_size=40, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.05)

for step in range(190):
    tokens = sentences(8, 12)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    update(optimizer, loss)
    schedule.step()
"""

DIVERGING_FROM_THE_START = """
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1.1)
teacher = torch.randn(8, 1)

for step in range(60):
    x = torch.randn(256, 8)
    update(optimizer, F.mse_loss(model(x), x @ teacher))
"""

KERAS_CORRUPT_EXAMPLE = """
x = random.normal(size=(32 * 150, 8)).astype("float32")
y = np.tanh(x @ random.normal(size=(8, 1))).astype("float32")
x[32 * 120 + 5] *= 1000
model = keras.Sequential([keras.Input((8,)), layers.Dense(32, activation="relu"), layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, y, batch_size=32, shuffle=False, verbose=0)
"""

KERAS_RISING_RATE = """
tokens = sentences(8 * 190, 9)
model = language_model(8)
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(1e-3, 1, 1.05)), cross_entropy)
model.fit(tokens[:, :-1], tokens[:, 1:], batch_size=8, verbose=0)
"""

# Each name leads to the framework, the source, and the first and last step at which the first spike may be found.
# Steps count from 0.
SPIKING = {
    "unnormalised_batch": ("torch", TORCH + UNNORMALISED_BATCH, 30, 30),
    "sentinel_target": ("torch", TORCH + SENTINEL_TARGET, 600, 600),
    "shuffled_labels": ("torch", TORCH + SHUFFLED_LABELS, 500, 500),
    "learning_rate_jump": ("torch", TORCH + LEARNING_RATE_JUMP, 201, 210),
    "gradient_spike_with_a_calm_loss": ("torch", TORCH + GRADIENT_SPIKE_WITH_A_CALM_LOSS, 150, 150),
    "gpt_with_a_rising_rate_in_bfloat16": ("torch", TORCH + GPT_WITH_A_RISING_RATE_IN_BFLOAT16, 100, 175),
    "diverging_from_the_start": ("torch", TORCH + DIVERGING_FROM_THE_START, 1, 40),
    "keras_corrupt_example": ("tensorflow", KERAS + KERAS_CORRUPT_EXAMPLE, 120, 120),
    "keras_rising_rate": ("tensorflow", KERAS + KERAS_RISING_RATE, 100, 165),
}
