"""Endless training of a model whose layers have long names, like BERT's, that differ only in the middle and the end."""

import time
from collections import OrderedDict

import torch
from torch import nn


def named(path, layer):
    for name in reversed(path.split(".")):
        layer = nn.Sequential(OrderedDict([(name, layer)]))
    return layer


def block():
    heads = nn.Sequential(OrderedDict((name, nn.Linear(8, 8)) for name in ("query", "key", "value")))
    return named("multi_head_attention.scaled_self_attention", heads)


model = named("bert_for_pretraining.encoder.layer", nn.Sequential(block(), block(), block()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.arange(4.0)[:, None, None].expand(4, 5, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.02)
