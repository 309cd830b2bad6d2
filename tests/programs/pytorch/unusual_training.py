"""Unusual training loops."""

import asyncio
import os
import signal
import threading

import torch
from cases import run_case
from three_steps import device, mlp, show, train, x, y
from torch import nn
from torch.nn import functional as F
from torch.optim import swa_utils


def two_threads():
    models = [nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 1)) for _ in range(2)]

    def work(own):
        optimizer = torch.optim.Adam(own.parameters())
        for step in range(40):
            optimizer.zero_grad()
            own(x[step % 3]).square().mean().backward()
            optimizer.step()

    threads = [threading.Thread(target=work, args=[each]) for each in models]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    show(*(tensor for each in models for tensor in each.state_dict().values()))


def training_on_a_thread():
    model = mlp()
    threading.Thread(target=train, args=[model]).start()


def under_asyncio():
    model = mlp()

    async def main():
        got = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, got.set)
        train(model)
        os.kill(os.getpid(), signal.SIGUSR1)
        await got.wait()
        await asyncio.to_thread(train, model)
        train(model)

    asyncio.run(main())


def optimizer_in_backward():
    model = mlp()
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    for step in range(3):
        model(x[step]).mean().backward()
    show(*model.parameters())


def sharpness_aware():
    model = mlp()

    def compute(step):
        model(x[step]).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(0.01 * weight.grad)
        model.zero_grad()
        return model(x[step]).square().mean()

    train(model, compute)


def line_search():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x[0]), y[0])
        loss.backward()
        return loss

    show(optimizer.step(closure), optimizer.step(closure))


def other_optimizers():
    model = mlp()
    train(model, optimizer=torch.optim.Adafactor(model.parameters()))
    train(model, optimizer=torch.optim.Adam(model.parameters(), torch.tensor(0.01), fused=True))
    train(model, optimizer=torch.optim.RAdam(model.named_parameters(), foreach=True))


def moving_average():
    model = mlp()
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    train(model, lambda step: average.update_parameters(model) or F.mse_loss(model(x[step]), average(x[0]).detach()))


def carried_state():
    model = nn.LSTM(4, 1)
    state = None

    def compute(step):
        nonlocal state
        output, state = model(x[step], state)
        state = tuple(each.detach() for each in state)
        return output.mean()

    train(model, compute)


def autocast():
    model = mlp()

    def compute(step):
        with torch.autocast(device, torch.bfloat16):
            with torch.no_grad():
                target = model(x[0] @ torch.eye(4))
            return (model(x[step] @ torch.eye(4)) - target).mean() + model[0].bias.sum()

    train(model, compute)


if __name__ == "__main__":
    run_case(globals())
