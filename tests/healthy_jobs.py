"""Training scripts of many kinds with nothing wrong in them, in which the debugger must find nothing.

Each reads `SEED` from the environment, and `LENGTH`, a factor on its number of steps.
"""

SETTINGS = """
import os

SEED = int(os.environ.get("SEED", 0))
LENGTH = float(os.environ.get("LENGTH", 1))
"""

TORCH = f"""{SETTINGS}
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(SEED)


def steps(count):
    return range(int(count * LENGTH))


def mlp(inputs, outputs, width=32, activation=nn.GELU):
    return nn.Sequential(
        nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, outputs)
    )


def update(optimizer, loss, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


def sentences(count, length, words=40):
    # Nine words in ten are the successor of the word before, so there is something to learn and some noise.
    strides = torch.where(torch.rand(count, length) < 0.9, 1, torch.randint(words, (count, length)))
    strides[:, 0] = torch.randint(words, (count,))
    return strides.cumsum(1) % words
"""

KERAS = f"""{SETTINGS}
import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(SEED)
random = np.random.default_rng(SEED)


def pictures(count, size, channels=1):
    patterns = random.normal(size=(4, size, size, channels))
    labels = random.integers(4, size=count)
    return (0.5 * patterns[labels] + random.normal(size=(count, size, size, channels))).astype("float32"), labels


def sentences(count, length, words=40):
    # Nine words in ten are the successor of the word before, so there is something to learn and some noise.
    strides = np.where(random.random((count, length)) < 0.9, 1, random.integers(words, size=(count, length)))
    strides[:, 0] = random.integers(words, size=count)
    return strides.cumsum(1) % words


def language_model(length, words=40, width=16):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(words, width)(tokens)
    normal = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, width // 2, use_bias=False)(normal, normal, use_causal_mask=True)
    x = x + layers.Dense(width)(layers.Dense(2 * width, activation="gelu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(words)(x))


cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
"""

ONE_EXAMPLE_AT_A_TIME = """
model = nn.Sequential(nn.Linear(6, 48), nn.LeakyReLU(), nn.Linear(48, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
centres = 1.5 * torch.randn(3, 6)

for step in steps(1200):
    labels = torch.randint(3, (1,))
    update(optimizer, F.cross_entropy(model(centres[labels] + torch.randn(1, 6)), labels))
"""

FULL_BATCH_TO_CONVERGENCE = """
x = torch.randn(12, 6)
y = torch.sin(x.sum(1, keepdim=True))
model = mlp(6, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for step in steps(1000):
    update(optimizer, F.mse_loss(model(x), y))
"""

HEAVY_TAILED_TARGETS = """
model = mlp(8, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
teacher, noise = torch.randn(8, 1), torch.distributions.StudentT(3.0)

for step in steps(600):
    x = torch.randn(16, 8)
    update(optimizer, F.mse_loss(model(x), x @ teacher + noise.sample((16, 1))))
"""

GAN = """
generator, discriminator = mlp(4, 2), mlp(2, 1, activation=nn.LeakyReLU)
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
modes = 2 * torch.randn(6, 2)

for step in steps(350):
    real = modes[torch.randint(6, (32,))] + 0.1 * torch.randn(32, 2)
    fake = generator(torch.randn(32, 4))
    mistakes = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake.detach())).mean()
    update(discriminator_optimizer, mistakes)
    update(generator_optimizer, F.softplus(-discriminator(fake)).mean())
"""

WGAN_WITH_GRADIENT_PENALTY = """
generator, critic = mlp(4, 2), mlp(2, 1)
critic[-1].bias = None  # It would cancel out of the critic's loss.
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.9))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.9))
modes = 2 * torch.randn(6, 2)

for step in steps(360):
    real = modes[torch.randint(6, (32,))] + 0.1 * torch.randn(32, 2)
    with torch.no_grad():
        fake = generator(torch.randn(32, 4))
    between = torch.lerp(real, fake, torch.rand(32, 1)).requires_grad_()
    (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (slopes.norm(dim=1) - 1).square().mean()
    update(critic_optimizer, critic(fake).mean() - critic(real).mean() + 10 * penalty)
    if step % 3 == 2:
        update(generator_optimizer, -critic(generator(torch.randn(32, 4))).mean())
"""

POLICY_GRADIENT = """
policy = mlp(6, 4)
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
payoffs, baseline = torch.randn(6, 4), 0.0

for step in steps(400):
    states = torch.randn(16, 6)
    choices = torch.distributions.Categorical(logits=policy(states))
    actions = choices.sample()
    rewards = (states @ payoffs)[torch.arange(16), actions] + torch.randn(16)
    loss = -(choices.log_prob(actions) * (rewards - baseline)).mean() - 0.01 * choices.entropy().mean()
    update(optimizer, loss)
    baseline += 0.1 * (rewards.mean().item() - baseline)
"""

Q_LEARNING = """
values, target = mlp(4, 2), mlp(4, 2).requires_grad_(False)
optimizer = torch.optim.Adam(values.parameters(), lr=2e-3)

for step in steps(500):
    if step % 40 == 0:
        target.load_state_dict(values.state_dict())
    states, actions = torch.randn(32, 4), torch.randint(2, (32, 1))
    following = 0.9 * states + 0.3 * (2 * actions - 1) + 0.2 * torch.randn(32, 4)
    is_alive = following[:, :1].abs() < 2
    returns = 1 + 0.99 * is_alive * target(following).amax(1, keepdim=True)
    update(optimizer, F.mse_loss(values(states).gather(1, actions), returns))
"""

TASKS_IN_TURN = """
model = mlp(8, 6)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
teacher = torch.randn(8, 6)

for step in steps(400):
    x = torch.randn(32, 8)
    outputs, truth = model(x), x @ teacher
    if step % 10 == 9:
        loss = F.mse_loss(outputs[:, 4], 5 * truth[:, 4] + 5 * torch.randn(32))
    elif step % 2:
        loss = F.cross_entropy(outputs[:, :4], truth[:, :4].argmax(1))
    else:
        loss = F.binary_cross_entropy_with_logits(outputs[:, 5], (truth[:, 5] > 0).float())
    update(optimizer, loss)
"""

VAE_WITH_KL_ANNEALING = """
encoder, decoder = mlp(16, 8), mlp(4, 16)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)
mixing = torch.randn(3, 16) / 2

for step in steps(400):
    x = torch.randn(32, 3) @ mixing + 0.1 * torch.randn(32, 16)
    mean, log_variance = encoder(x).chunk(2, 1)
    codes = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
    weight = min(1.0, step % 200 / 120)
    update(optimizer, (decoder(codes) - x).square().sum(1).mean() + weight * divergence)
"""

DIFFUSION_WITH_WARM_RESTARTS = """
model = mlp(3, 2)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100, 2)
modes, signal = 2 * torch.randn(4, 2), (1 - torch.linspace(1e-4, 0.1, 100)).cumprod(0)

for step in steps(400):
    clean = modes[torch.randint(4, (4,))] + 0.1 * torch.randn(4, 2)
    times, noise = torch.randint(100, (4, 1)), torch.randn(4, 2)
    noisy = signal[times].sqrt() * clean + (1 - signal[times]).sqrt() * noise
    update(optimizer, F.mse_loss(model(torch.cat([noisy, times / 100], 1)), noise))
    schedule.step()
"""

LSTM_ON_SORTED_LENGTHS = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(40, 16), nn.Linear(24, 40)
        self.lstm = nn.LSTM(16, 24, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

for step in steps(400):
    # An epoch goes from its shortest sentences to its longest, and ends on a short batch.
    position = step % 100
    tokens = sentences(2 if position == 99 else 8, 3 + position // 3)
    logits = model(tokens[:, :-1])
    update(optimizer, F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum"), clip=1.0)
"""

CONTRASTIVE_WITH_UNFREEZING = """
model = nn.Sequential(mlp(16, 32).requires_grad_(False), nn.Linear(32, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

for step in steps(500):
    if step == 200:
        model.requires_grad_(True)
    x = torch.randn(32, 16)
    first, second = F.normalize(model(torch.cat([x, x]) + 0.2 * torch.randn(64, 16))).chunk(2)
    update(optimizer, F.cross_entropy(first @ second.T / 0.1, torch.arange(32)))
"""

BERT_MASKED_WORDS = """
import transformers

sizes = dict(vocab_size=41, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, max_position_embeddings=16))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
schedule = transformers.get_linear_schedule_with_warmup(optimizer, 30, len(steps(180)))

for step in steps(180):
    tokens = sentences(8, 12)
    is_masked = torch.rand(8, 12) < 0.15
    is_masked[0, step % 12] = True
    loss = model(input_ids=tokens.masked_fill(is_masked, 40), labels=tokens.masked_fill(~is_masked, -100)).loss
    update(optimizer, loss, clip=1.0)
    schedule.step()
"""

GPT2_UNDER_A_TRAINER = """
import tempfile

import transformers

sizes = dict(vocab_size=40, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
data = [{"input_ids": tokens, "labels": tokens} for tokens in sentences(250, 12)]

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=len(steps(150)),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=5e-3,
        warmup_steps=10,
        seed=SEED,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=data).train()
"""

LLAMA_IN_BFLOAT16 = """
import transformers

sizes = dict(vocab_size=40, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(steps(200)))

for step in steps(200):
    tokens = sentences(4, 12)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    update(optimizer, loss, clip=1.0)
    schedule.step()
"""

T5_COPYING = """
import transformers

sizes = dict(vocab_size=40, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

for step in steps(150):
    tokens = sentences(8, int(torch.randint(3, 10, ())))
    update(optimizer, model(input_ids=tokens, labels=tokens).loss)
"""

VIT_WITH_NOISY_LABELS = """
import transformers

sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
model = transformers.ViTForImageClassification(
    transformers.ViTConfig(**sizes, image_size=8, patch_size=4, num_labels=4)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
patterns = torch.randn(4, 3, 8, 8)

for step in steps(200):
    classes = torch.randint(4, (8,))
    labels = torch.where(torch.rand(8) < 0.03, torch.randint(4, (8,)), classes)
    update(optimizer, model(pixel_values=patterns[classes] + torch.randn(8, 3, 8, 8), labels=labels).loss)
"""

KERAS_CONVNET_MEMORISING = """
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(8, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(4),
    ]
)
model.compile(keras.optimizers.Adam(5e-3), cross_entropy)
model.fit(*pictures(402, 8), batch_size=16, epochs=int(10 * LENGTH), validation_split=0.2, verbose=0)
"""

KERAS_LSTM_FORECAST = """
times = np.arange(1613)
series = (np.sin(times / 5) + 0.5 * np.sin(times / 17) + 0.05 * random.normal(size=len(times))).astype("float32")
windows = np.lib.stride_tricks.sliding_window_view(series, 13).copy()
model = keras.Sequential([keras.Input((12, 1)), layers.LSTM(16), layers.Dense(1)])
model.compile(keras.optimizers.RMSprop(3e-3, clipnorm=1.0), "mse")
model.fit(windows[:, :-1, None], windows[:, -1:], batch_size=16, epochs=int(2 * LENGTH), shuffle=False, verbose=0)
"""

KERAS_TRANSFORMER = """
tokens = sentences(int(1200 * LENGTH), 9)
model = language_model(8)
model.compile(keras.optimizers.AdamW(1e-2), cross_entropy)
model.fit(tokens[:, :-1], tokens[:, 1:], batch_size=8, verbose=0)
"""

KERAS_MOBILENET = """
whole = keras.applications.MobileNet((32, 32, 3), alpha=0.25, include_top=False, weights=None)
# Its first three blocks are enough, and are much quicker to compile than all thirteen.
features = layers.GlobalAveragePooling2D()(whole.get_layer("conv_pw_3_relu").output)
model = keras.Model(whole.input, layers.Dense(4)(features))
model.compile(keras.optimizers.SGD(0.05, momentum=0.9), cross_entropy)
model.fit(*pictures(240, 32, 3), batch_size=8, epochs=int(4 * LENGTH), verbose=0)
"""

# Each name leads to the framework that the script needs and to its source.
HEALTHY = {
    "one_example_at_a_time": ("torch", TORCH + ONE_EXAMPLE_AT_A_TIME),
    "full_batch_to_convergence": ("torch", TORCH + FULL_BATCH_TO_CONVERGENCE),
    "heavy_tailed_targets": ("torch", TORCH + HEAVY_TAILED_TARGETS),
    "gan": ("torch", TORCH + GAN),
    "wgan_with_gradient_penalty": ("torch", TORCH + WGAN_WITH_GRADIENT_PENALTY),
    "policy_gradient": ("torch", TORCH + POLICY_GRADIENT),
    "q_learning": ("torch", TORCH + Q_LEARNING),
    "tasks_in_turn": ("torch", TORCH + TASKS_IN_TURN),
    "vae_with_kl_annealing": ("torch", TORCH + VAE_WITH_KL_ANNEALING),
    "diffusion_with_warm_restarts": ("torch", TORCH + DIFFUSION_WITH_WARM_RESTARTS),
    "lstm_on_sorted_lengths": ("torch", TORCH + LSTM_ON_SORTED_LENGTHS),
    "contrastive_with_unfreezing": ("torch", TORCH + CONTRASTIVE_WITH_UNFREEZING),
    "bert_masked_words": ("torch", TORCH + BERT_MASKED_WORDS),
    "gpt2_under_a_trainer": ("torch", TORCH + GPT2_UNDER_A_TRAINER),
    "llama_in_bfloat16": ("torch", TORCH + LLAMA_IN_BFLOAT16),
    "t5_copying": ("torch", TORCH + T5_COPYING),
    "vit_with_noisy_labels": ("torch", TORCH + VIT_WITH_NOISY_LABELS),
    "keras_convnet_memorising": ("tensorflow", KERAS + KERAS_CONVNET_MEMORISING),
    "keras_lstm_forecast": ("tensorflow", KERAS + KERAS_LSTM_FORECAST),
    "keras_mobilenet": ("tensorflow", KERAS + KERAS_MOBILENET),
    "keras_transformer": ("keras-torch", KERAS + KERAS_TRANSFORMER),
}
