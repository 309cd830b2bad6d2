"""These pieces of PyTorch programs are joined into scripts by the tests of origins."""

START = """
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
x, y = torch.randn(10, 8, 4), torch.randn(10, 8, 1)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
found["weights"] = lambda: [each.detach() for each in model.parameters()]
make_optimizer = lambda: torch.optim.Adam(model.parameters())
compute = lambda step: F.mse_loss(model(x[step]), y[step])
"""
LOOP = """
optimizer = make_optimizer()
for step in range(10):
    loss = compute(step)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item().hex())
"""
ROOT_MODULE = """
class Root(nn.Module):
    def forward(self, x):
        return (x + 50).sqrt()  # origin
x[5, 3] = -100
model = nn.Sequential(Root(), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 1))
"""
LENGTH = """
x[2] = 0
model = nn.Linear(4, 3, bias=False)
def length(z):
    squares = (z * z).sum(-1)
    return squares.sqrt()  # origin
"""
SCALER_LOOP = """
optimizer, scaler = make_optimizer(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
for step in range(10):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = compute(step)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    print(loss.item().hex(), scaler.get_scale())
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch, index):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        print(loss.item().hex())
        return loss
    def validation_step(self, batch, index):
        self.net(batch[0][:3].clamp(-1, 1))
    def configure_optimizers(self):
        return make_optimizer()
data = torch.utils.data.DataLoader(list(zip(x, y)), batch_size=None)
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
lightning.Trainer(max_epochs=1, gradient_clip_val=1.0, **options).fit(Task(), data, data)
"""
GPT = """
from transformers import GPT2Config, GPT2LMHeadModel
model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, n_positions=8))
tokens = torch.randint(50, (10, 2, 8))
labels = tokens.clone()
def compute(step):
    return model(input_ids=tokens[step], labels=labels[step]).loss  # origin
"""
KERAS = """
import keras
keras.utils.set_random_seed(0)
class Root(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(x + 50)  # origin
model = keras.Sequential([keras.Input((4,)), Root(), keras.layers.Dense(8), keras.layers.Dropout(0.2),
                          keras.layers.Dense(1)])
model.compile("adam", "mse")
fit = lambda: print(model.fit(x.flatten(0, 1).numpy(), y.flatten(0, 1).numpy(), 8, shuffle=False, verbose=0).history)
"""
