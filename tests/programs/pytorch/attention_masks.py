"""Attention with every kind of mask and scale, which prints its weights.

With the identity for its values, an attention gives its own weights, and so is its own reference.
"""

import json

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as fused

torch.manual_seed(0)
wanted = {}


class Fused(nn.Module):
    def __init__(self, query, key, **options):
        super().__init__()
        self.query, self.key = nn.Parameter(torch.randn(query)), torch.randn(key)
        self.options = options

    def forward(self):
        values = torch.eye(self.key.shape[-2]).expand(*self.key.shape[:-1], -1)
        return fused(self.query, self.key, values, **self.options)


class Multihead(nn.Module):
    def __init__(self, query, key, given=None, **options):
        super().__init__()
        self.inner = nn.MultiheadAttention(8, 2, **options)
        if options.get("bias", True):
            nn.init.normal_(self.inner.in_proj_bias)
        self.query, self.key = torch.randn(query), torch.randn(key)
        self.given = given or {}

    def forward(self):
        self.inner(self.query, self.key, self.key, need_weights=False, **self.given)
        return self.inner.forward(self.query, self.key, self.key, average_attn_weights=False, **self.given)[1]


allowed = torch.rand(3, 1, 4, 5) > 0.4
allowed[1, 0, 2] = False
padding = torch.arange(5) > torch.tensor([[4], [2], [3]])
future = torch.ones(4, 4).triu(1).bool()
cases = nn.ModuleDict(
    {
        "causal": Fused((3, 2, 4, 6), (3, 2, 5, 6), is_causal=True),
        "masked": Fused((3, 2, 4, 6), (3, 2, 5, 6), attn_mask=allowed, scale=0.9),
        "biased": Fused((3, 2, 4, 6), (1, 2, 5, 6), attn_mask=torch.randn(2, 4, 5)),
        "grouped": Fused((3, 4, 4, 6), (3, 2, 5, 6), enable_gqa=True),
        "headless": Fused((3, 4, 6), (3, 5, 6), attn_mask=allowed[:, 0]),
        "windows": Fused((3, 2, 2, 4, 6), (3, 2, 2, 5, 6), attn_mask=torch.randn(2, 4, 5)),
        "padded": Multihead((4, 3, 8), (5, 3, 8), {"key_padding_mask": padding}),
        "hinted": Multihead((3, 4, 8), (3, 4, 8), {"attn_mask": future, "is_causal": True}, batch_first=True),
        "by_head": Multihead(
            (3, 4, 8), (3, 5, 6), {"attn_mask": torch.randn(6, 4, 5)}, batch_first=True, kdim=6, vdim=6
        ),
        "added": Multihead((4, 3, 8), (5, 3, 8), {"key_padding_mask": padding}, add_bias_kv=True, add_zero_attn=True),
        "single": Multihead((4, 8), (5, 8), bias=False),
    }
)


class All(nn.Module):
    def __init__(self):
        super().__init__()
        self.cases = cases

    def forward(self):
        wanted.update({name: case() for name, case in self.cases.items()})
        return sum(each.square().sum() for each in wanted.values())


model = All()
optimizer = torch.optim.SGD(model.parameters(), 1.0)
model().backward()
print(json.dumps({name: each.tolist() for name, each in wanted.items()}))
optimizer.step()
