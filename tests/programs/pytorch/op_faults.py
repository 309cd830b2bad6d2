"""NaNs that an op makes in the forward or the backward pass."""

import pathlib
import sys

import numpy as np
import torch
from cases import run_case
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from toy import adam, failing_model, length, mlp, mse, train, train_with_scaler, vanishing_model, x, y


def forward():
    train(failing_model())


def backward_with_clipping(is_strict=False):
    model = vanishing_model()
    optimizer = adam(model)
    for step in range(10):
        loss = length(model(x[step])).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=is_strict)
        optimizer.step()
        print(loss.item().hex())


def backward_with_strict_clipping():
    backward_with_clipping(is_strict=True)


def in_place_on_a_view():
    model = mlp()
    x[4, 0, 0] = -100

    def compute(step):
        z = model(x[step]).expand(8, 4) + x[step] + 50
        z[:, :2].log_()  # origin
        return z.mean()

    train(model, compute)


def fully_masked_row(how):
    model = mlp()
    x[:, :, 0] = 1
    x[6, 2] = -1
    mask = {
        "fill": lambda scores, hidden: scores.masked_fill(hidden, -torch.inf),
        "add": lambda scores, hidden: scores + torch.from_numpy(np.where(hidden.numpy(), -np.inf, 0)).float(),
        "where": lambda scores, hidden: torch.where(hidden, torch.tensor(-torch.inf), scores) / 2,
    }[how]

    def compute(step):
        masked = mask(model(x[step]) * x[step], x[step] < 0)
        return masked.softmax(-1).square().mean()  # origin

    train(model, compute)


def bare_tensors():
    weight = torch.ones(4, 1, requires_grad=True)
    x[6] = 0
    for step in range(10):
        (x[step] @ weight).abs().sqrt().mean().backward()  # origin
        weight.data -= 0.01 * weight.grad


def gradient_hook():
    model = mlp()

    def compute(step):
        output = model(x[step])
        output.register_hook(
            lambda gradient: gradient / (step - 3)  # origin
        )
        return output.mean()

    train(model, compute)


def preprocessing():
    model = mlp()
    spread = torch.ones(10, 1, 1)
    spread[8] = 0
    scaled = x * spread / spread  # origin
    train(model, lambda step: F.mse_loss(model(scaled[step]), y[step]))


def accumulation():
    model = failing_model(step=4)
    optimizer = adam(model)
    for batch in range(10):
        mse(model, batch).backward()
        if batch % 2:
            optimizer.step()
            optimizer.zero_grad()


def checkpointed(reentrant):
    model = vanishing_model()
    train(model, lambda step: checkpoint(length, model(x[step]), use_reentrant=reentrant).mean())


def gradient_penalty():
    model = mlp()

    def compute(step):
        batch = x[step].clone().requires_grad_()
        (slope,) = torch.autograd.grad((model(batch) * (step != 3)).sum(), batch, create_graph=True)
        return slope.square().sum().sqrt()  # origin

    train(model, compute)


def branch_that_where_drops():
    model = mlp()

    def compute(step):
        z = model(x[step]) + (200 if step == 4 else 0)
        negative = z.exp() - 1  # origin
        return torch.where(z > 0, z, negative).mean()

    train(model, compute)


def custom_backward():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z, divisor):
            ctx.divisor = divisor
            return z * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.divisor, None  # origin

    model = mlp()
    train(model, lambda step: Scale.apply(model(x[step]), 3.0 - step).mean())


def bad_loss_under_a_scaler():
    train_with_scaler(failing_model())


def bad_gradient_under_a_scaler(steps):
    model = vanishing_model()
    train_with_scaler(model, lambda step: length(model(x[2]).float()).mean(), steps=steps)


def sparse_gradient():
    model = nn.Embedding(20, 4, sparse=True)

    def compute(step):
        return (model(torch.tensor([1, step])) * (step != 4)).square().sum().sqrt()  # origin

    train(model, compute, torch.optim.SparseAdam(model.parameters()))


def no_optimizer():
    model = failing_model()
    for step in range(10):
        model.zero_grad()
        mse(model, step).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad


def second_optimizer():
    model = mlp()
    other = nn.Linear(4, 1)
    first = adam(model)
    second = torch.optim.SGD(other.parameters(), 0.1)
    for step in range(10):
        mse(model, step).backward()
        first.step()
        (other(x[step]).mean() / (3 - step)).backward()  # origin
        second.step()


def optimizer_with_a_closure():
    model = failing_model()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for step in range(10):

        def closure(step=step):
            optimizer.zero_grad()
            loss = mse(model, step)
            loss.backward()
            return loss

        optimizer.step(closure)


def compiled_model():
    train(torch.compile(failing_model(), backend="aot_eager"))


def inf_into_a_norm(kind, dtype):
    rows = x.abs().to(getattr(torch, dtype))
    rows[3, 0, 0] = 0
    norm = getattr(nn, kind)(8, track_running_stats=True)
    model = nn.Sequential(norm, nn.Linear(4, 1)).to(rows.dtype)
    train(model, lambda step: model(rows[step].log().expand(2, 8, 4)).mean())  # origin


def kernel_past_the_dispatcher():
    class NumPyRoot(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            out = torch.empty_like(z)  # origin
            np.sqrt(z.detach().numpy(), out=out.numpy())
            return out

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    model = mlp()
    train(model, lambda step: NumPyRoot.apply(model(x[step]) + (9 if step != 4 else -9)).mean())


def behind_cond(is_compiled):
    model = torch.compile(mlp(), backend="eager") if is_compiled else mlp()

    def compute(step):
        z = torch.cond(x[step].sum() > 0, torch.sin, torch.cos, (model(x[step]),))
        return (z + (9 if step != 1 else -9)).sqrt().mean()  # origin

    train(model, compute)


def jagged_tensor():
    model = mlp()

    def compute(step):
        rows = torch.nested.nested_tensor_from_jagged(model(x[step]), torch.tensor([0, 3, 8]))
        return (rows + (9 if step != 4 else -9)).sqrt().values().mean()  # origin

    train(model, compute)


def labels_ignored_by_a_positive_index():
    model = nn.Linear(4, 3)

    def compute(step):
        return F.cross_entropy(model(x[step]), torch.full((8,), int(step != 4)), ignore_index=0)  # origin

    train(model, compute)


def ctc_input_too_short_for_its_repeats():
    model = nn.Linear(4, 3)

    def compute(step):
        scores = model(x[step])[:, None].log_softmax(-1)
        return F.ctc_loss(scores, torch.tensor([[1, 1, 2]]), [8 if step != 4 else 3], [3])  # origin

    train(model, compute)


def repeated_eigenvalues():
    model = nn.Linear(4, 3)

    def compute(step):
        z = model(x[step]) * (step != 4)
        return torch.linalg.eigh(z.T @ z + torch.eye(3))[1][0].abs().sum()  # origin

    train(model, compute)


def mask_after_the_op():
    model = mlp()
    y[4, 2] = torch.nan
    train(model, lambda step: (model(x[step]) - y[step]).square()[~y[step].isnan()].mean())


def divergence():
    model = nn.Linear(4, 1)
    x.mul_(300)
    train(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))


def source_edited_after_its_import():
    edited = pathlib.Path("edited.py")
    edited.write_text("def root(z):\n    return z.sqrt()\n")
    sys.path.insert(0, f"../{pathlib.Path.cwd().name}")
    from edited import root

    edited.write_text("# A new first line.\n# And another.\n")
    model = mlp()
    train(model, lambda step: root(model(x[step]) + (9 if step != 4 else -9)).mean())


def one_element_of_a_large_tensor():
    model = nn.Linear(1, 300)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for step in range(9):
        shift = torch.full((200, 300), 9.0)
        shift[150, 250] -= 99 * (step == 8)
        (model(torch.ones(200, 1)) + shift).sqrt().sum().backward()
        optimizer.step()


if __name__ == "__main__":
    run_case(globals())
