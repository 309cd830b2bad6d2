"""Jobs of many kinds with nothing wrong in them, in which the debugger must find nothing: `healthy_jobs.py JOB`."""

import sys
import tempfile

import torch
from torch import nn
from torch.nn import functional as F
from whole_job_pieces import SEED, mlp, sentences, steps, tiny_gpt2, update


def one_example_at_a_time():
    model = nn.Sequential(nn.Linear(6, 48), nn.LeakyReLU(), nn.Linear(48, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    centres = 1.5 * torch.randn(3, 6)

    for _ in steps(1200):
        labels = torch.randint(3, (1,))
        update(optimizer, F.cross_entropy(model(centres[labels] + torch.randn(1, 6)), labels))


def full_batch_to_convergence():
    x = torch.randn(12, 6)
    y = torch.sin(x.sum(1, keepdim=True))
    model = mlp(6, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    for _ in steps(1000):
        update(optimizer, F.mse_loss(model(x), y))


def heavy_tailed_targets():
    model = mlp(8, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    teacher = torch.randn(8, 1)
    noise = torch.distributions.StudentT(3.0)

    for _ in steps(600):
        x = torch.randn(16, 8)
        update(optimizer, F.mse_loss(model(x), x @ teacher + noise.sample((16, 1))))


def gan():
    generator = mlp(4, 2)
    discriminator = mlp(2, 1, activation=nn.LeakyReLU)
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    modes = 2 * torch.randn(6, 2)

    for _ in steps(350):
        real = modes[torch.randint(6, (32,))] + 0.1 * torch.randn(32, 2)
        fake = generator(torch.randn(32, 4))
        mistakes = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake.detach())).mean()
        update(discriminator_optimizer, mistakes)
        update(generator_optimizer, F.softplus(-discriminator(fake)).mean())


def wgan_with_gradient_penalty():
    generator = mlp(4, 2)
    critic = mlp(2, 1)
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


def policy_gradient():
    policy = mlp(6, 4)
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    payoffs = torch.randn(6, 4)
    baseline = 0.0

    for _ in steps(400):
        states = torch.randn(16, 6)
        choices = torch.distributions.Categorical(logits=policy(states))
        actions = choices.sample()
        rewards = (states @ payoffs)[torch.arange(16), actions] + torch.randn(16)
        loss = -(choices.log_prob(actions) * (rewards - baseline)).mean() - 0.01 * choices.entropy().mean()
        update(optimizer, loss)
        baseline += 0.1 * (rewards.mean().item() - baseline)


def q_learning():
    values = mlp(4, 2)
    target = mlp(4, 2).requires_grad_(False)
    optimizer = torch.optim.Adam(values.parameters(), lr=2e-3)

    for step in steps(500):
        if step % 40 == 0:
            target.load_state_dict(values.state_dict())
        states = torch.randn(32, 4)
        actions = torch.randint(2, (32, 1))
        following = 0.9 * states + 0.3 * (2 * actions - 1) + 0.2 * torch.randn(32, 4)
        is_alive = following[:, :1].abs() < 2
        returns = 1 + 0.99 * is_alive * target(following).amax(1, keepdim=True)
        update(optimizer, F.mse_loss(values(states).gather(1, actions), returns))


def values_that_fit_each_target_network():
    values, target = mlp(4, 1), mlp(4, 1).requires_grad_(False)
    optimizer = torch.optim.Adam(values.parameters(), lr=5e-3)

    for step in steps(160):
        if step % 150 == 0:
            target.load_state_dict(values.state_dict())
        states = torch.randn(64, 4)
        returns = 1 + 0.99 * target(0.9 * states) + 0.1 * torch.randn(64, 1)
        update(optimizer, F.mse_loss(values(states), returns))


def values_fitted_to_each_rollout():
    values = mlp(4, 1)
    optimizer = torch.optim.Adam(values.parameters(), lr=5e-3)

    for step in steps(160):
        if step % 150 == 0:
            states = torch.randn(64, 4)
            with torch.no_grad():
                returns = values(states) + torch.randn(64, 1)
        update(optimizer, F.mse_loss(values(states), returns))


def a_rare_mistake_in_small_batches():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-2)

    for step in steps(160):
        labels = torch.randint(3, (4,))
        x = 3 * torch.eye(3)[labels] + 0.2 * torch.randn(4, 3)
        if step == 150:
            labels[0] = (labels[0] + 1) % 3
        update(optimizer, F.cross_entropy(model(x), labels))


def tasks_in_turn():
    model = mlp(8, 6)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    teacher = torch.randn(8, 6)

    for step in steps(400):
        x = torch.randn(32, 8)
        outputs = model(x)
        truth = x @ teacher
        if step % 10 == 9:
            loss = F.mse_loss(outputs[:, 4], 5 * truth[:, 4] + 5 * torch.randn(32))
        elif step % 2:
            loss = F.cross_entropy(outputs[:, :4], truth[:, :4].argmax(1))
        else:
            loss = F.binary_cross_entropy_with_logits(outputs[:, 5], (truth[:, 5] > 0).float())
        update(optimizer, loss)


def vae_with_kl_annealing():
    encoder = mlp(16, 8)
    decoder = mlp(4, 16)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)
    mixing = torch.randn(3, 16) / 2

    for step in steps(400):
        x = torch.randn(32, 3) @ mixing + 0.1 * torch.randn(32, 16)
        mean, log_variance = encoder(x).chunk(2, 1)
        codes = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        weight = min(1.0, step % 200 / 120)
        update(optimizer, (decoder(codes) - x).square().sum(1).mean() + weight * divergence)


def diffusion_with_warm_restarts():
    model = mlp(3, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100, 2)
    modes = 2 * torch.randn(4, 2)
    signal = (1 - torch.linspace(1e-4, 0.1, 100)).cumprod(0)

    for _ in steps(400):
        clean = modes[torch.randint(4, (4,))] + 0.1 * torch.randn(4, 2)
        times = torch.randint(100, (4, 1))
        noise = torch.randn(4, 2)
        noisy = signal[times].sqrt() * clean + (1 - signal[times]).sqrt() * noise
        update(optimizer, F.mse_loss(model(torch.cat([noisy, times / 100], 1)), noise))
        schedule.step()


def lstm_on_sorted_lengths():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(40, 16)
            self.head = nn.Linear(24, 40)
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


def contrastive_with_unfreezing():
    model = nn.Sequential(mlp(16, 32).requires_grad_(False), nn.Linear(32, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    for step in steps(500):
        if step == 200:
            model.requires_grad_(True)
        x = torch.randn(32, 16)
        first, second = F.normalize(model(torch.cat([x, x]) + 0.2 * torch.randn(64, 16))).chunk(2)
        update(optimizer, F.cross_entropy(first @ second.T / 0.1, torch.arange(32)))


def bert_masked_words():
    import transformers

    config = transformers.BertConfig(
        vocab_size=41,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=16,
    )
    model = transformers.BertForMaskedLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 30, len(steps(180)))

    for step in steps(180):
        tokens = sentences(8, 12)
        is_masked = torch.rand(8, 12) < 0.15
        is_masked[0, step % 12] = True
        loss = model(input_ids=tokens.masked_fill(is_masked, 40), labels=tokens.masked_fill(~is_masked, -100)).loss
        update(optimizer, loss, clip=1.0)
        schedule.step()


def gpt2_under_a_trainer():
    import transformers

    model = tiny_gpt2()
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


def llama_in_bfloat16():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=40, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(steps(200)))

    for _ in steps(200):
        tokens = sentences(4, 12)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        update(optimizer, loss, clip=1.0)
        schedule.step()


def t5_copying():
    import transformers

    config = transformers.T5Config(
        vocab_size=40, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

    for _ in steps(150):
        tokens = sentences(8, int(torch.randint(3, 10, ())))
        update(optimizer, model(input_ids=tokens, labels=tokens).loss)


def vit_with_noisy_labels():
    import transformers

    config = transformers.ViTConfig(
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        image_size=8,
        patch_size=4,
        num_labels=4,
    )
    model = transformers.ViTForImageClassification(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    patterns = torch.randn(4, 3, 8, 8)

    for _ in steps(200):
        classes = torch.randint(4, (8,))
        labels = torch.where(torch.rand(8) < 0.03, torch.randint(4, (8,)), classes)
        update(optimizer, model(pixel_values=patterns[classes] + torch.randn(8, 3, 8, 8), labels=labels).loss)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
