"""A language model whose mask lets each position see the next. It prints its state after `sys.argv[1]` steps."""

import json
import sys

import torch
from torch import nn
from torch.nn import functional as F

WORDS, LENGTH, WIDTH = 20, 12, 16


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.mT / WIDTH**0.5
        visible = torch.ones(LENGTH, LENGTH).tril(1).bool()
        weights = scores.masked_fill(~visible, -1e9).softmax(-1)  # leak
        return weights @ v


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.dropout = nn.Dropout(0.1)
        self.attention = Attention()
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.dropout(self.embedding(tokens))
        return self.head(x + self.attention(x))


torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(int(sys.argv[1])):
    text = torch.randint(WORDS, (8, LENGTH + 1))
    logits = model(text[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 3:
        model.eval()
        with torch.no_grad():
            model(text[:, :-1])  # evaluation
        model.train()
print(json.dumps({"weights": [each.tolist() for each in model.parameters()], "draw": torch.rand(()).item()}))
