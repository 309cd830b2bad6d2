"""The proof for PyTorch: a loader, a compiled model and a custom Function, whose gradient is the NaN."""

from typing import Any

import torch


class Root(torch.autograd.Function):  # type: ignore[misc]
    """The Function at fault."""

    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        context.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient / context.saved_tensors[0].sqrt() / 2  # origin


layer = torch.nn.Linear(1, 1)
model, optimizer = torch.compile(layer, backend="eager"), torch.optim.Adam(layer.parameters())
for x in torch.utils.data.DataLoader(torch.tensor([[1.0], [1.0], [0.0], [1.0]])):
    optimizer.zero_grad()
    Root.apply((model(x).square() + 1) * x).sum().backward()
    optimizer.step()
assert layer.weight.isfinite().all() and optimizer.state[layer.weight]["step"] == 3
