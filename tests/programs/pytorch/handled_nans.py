"""Programs that meet a NaN and apply no update with it: they die of it, give up, skip it, or only report it."""

import contextlib

import numpy as np
import torch
from cases import run_case
from torch import nn
from toy import adam, failing_model, mlp, mse, train, x, y


def distribution_raises():
    model = failing_model()
    train(model, lambda step: torch.distributions.Categorical(logits=model(x[step]).T).entropy().mean())


def loss_raises():
    model = failing_model()
    train(model, lambda step: nn.BCELoss()(model(x[step]).sigmoid(), y[step].sigmoid()))


def sampling_raises():
    model = failing_model()
    train(model, lambda step: (out := model(x[step]))[out.T.softmax(-1).multinomial(1)].mean())


def module_asserts():
    def insist(module, inputs):
        assert inputs[0].isfinite().all(), "NaN"

    model = failing_model()
    model[-1].register_forward_pre_hook(insist)
    train(model)


def look_at_the_loss(then):
    model = failing_model()
    optimizer = adam(model)
    for step in range(10):
        loss = mse(model, step)
        if then == "exit_with_1" and not np.isfinite(loss.item()):
            raise SystemExit(1)
        if then == "exit_with_0" and loss.isnan():
            raise SystemExit
        if then == "assert_small":
            assert loss < 100
        if then == "assert_finite":
            assert loss.isfinite()
        if then == "raise" and float(loss) != float(loss):
            raise RuntimeError("giving up")
        if then == "go_on":
            loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item().hex())


def unrelated_error(kind):
    model = mlp()

    def compute(step):
        loss = (model(x[step]) + torch.tensor([0, -torch.inf])).softmax(-1).mean()
        if step == 4 and kind == "file":
            open("loss=nan/model.pt").close()
        if step == 4 and kind == "shapes":
            return x[step] @ x[step]
        if step == 4 and kind == "key":
            return {}[step]
        if step == 4 and kind == "exit":
            raise SystemExit(7)
        return loss

    train(model, compute)


def skip_batches(by, *more_bad_steps):
    """Skip step 5 and the other bad ones. `by` is what the loop knows them by."""
    model = failing_model(has_norm=False)
    optimizer = adam(model)
    for step in more_bad_steps:
        x[step, 0] = -100
    for step in range(10):
        if by == "outputs" and model(x[step]).isnan().any():
            continue
        loss = mse(model, step)
        if by == "value" and np.isnan(loss.item()):
            continue
        if by == "isfinite" and not torch.isfinite(loss):
            continue
        if by == "isnan" and loss.isnan():
            continue
        if by == "comparison" and not loss < 100:
            continue
        optimizer.zero_grad()
        loss.backward()
        if by == "isnan_after_backward" and loss.isnan():
            continue
        if by == "gradient_norm" and not nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            model.zero_grad()
        optimizer.step()
        print(loss.item().hex())


def skip_a_batch_and_exit(status):
    skip_batches("isfinite")
    if status is not None:
        raise SystemExit(status)


def skip_ahead_of_the_model():
    model = mlp()
    optimizer = adam(model)
    x[3:6, 0, 0] = -100
    for step in range(10):
        rows = (x[step] + 50).log()  # origin
        if rows.isnan().any():
            continue
        model(rows).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def bad_validation_loss(added_as):
    def validate():
        total = 0
        losses = []
        model.eval()
        with torch.no_grad():
            for batch in range(10):
                loss = (model(x[batch]).abs() / y[batch].abs()).mean()  # origin
                if added_as == "number":
                    total += loss.item()
                elif added_as == "tensor_in_place":
                    total += loss
                elif added_as == "weighted_tensor":
                    total = total + loss * 8
                elif added_as == "list":
                    losses.append(loss)
        model.train()
        print(float(total + sum(losses)))

    model = mlp()
    optimizer = adam(model)
    y[[2, 9], 0] = 0
    for step in range(10):
        loss = mse(model, step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item().hex())
        if step in (3, 9):
            validate()


def unseen_in_a_forked_process():
    model = mlp()
    worker = torch.multiprocessing.get_context("fork").Process(target=lambda: mse(model, 0).backward())
    torch.set_num_threads(1)
    worker.start()
    worker.join()
    train(model)


def unseen_in_torch_func():
    model = mlp()
    weights = dict(model.named_parameters())
    torch.func.grad(lambda weights: torch.func.functional_call(model, weights, x[0]).mean())(weights)
    train(model)


def unseen_in_a_cuda_graph():
    with contextlib.suppress(Exception):
        torch.cuda.CUDAGraph.replay(None)
    train(mlp())


if __name__ == "__main__":
    run_case(globals())
