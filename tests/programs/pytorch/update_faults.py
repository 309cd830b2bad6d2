"""NaNs that an update makes from finite gradients."""

import numpy as np
import torch
from cases import run_case
from toy import adam, mlp, mse, x, y


def train(model, optimizer, before_update=lambda step: None):
    for step in range(10):
        loss = mse(model, step)
        optimizer.zero_grad()
        loss.backward()
        before_update(step)
        optimizer.step()  # origin
        print(loss.item().hex())


def adam_without_epsilon(foreach):
    model = mlp()
    x[0, :, 1] = 0
    train(model, adam(model, eps=0, foreach=foreach))


def rate_that_jumps():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    y[4] *= 100

    def set_rate(step):
        optimizer.param_groups[0]["lr"] = 3e38 if step == 4 else 0.01

    train(model, optimizer, set_rate)


def state_spoiled_through_numpy():
    model = mlp()
    optimizer = adam(model)

    def spoil(step):
        if step == 4:
            optimizer.state[model[0].bias]["exp_avg"].numpy()[0] = np.nan

    train(model, optimizer, spoil)


def by_hand(is_in_place):
    model = mlp()
    for step in range(10):
        mse(model, step).backward()
        with torch.no_grad():
            for weight in model.parameters():
                change = 0.01 * weight.grad / (step - 3)  # origin
                if is_in_place:
                    weight -= change
                else:
                    weight.data = weight.data - change


def constraint_after_the_update():
    model = mlp()
    optimizer = adam(model)
    for step in range(10):
        loss = mse(model, step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item().hex())
        model[0].weight.data.div_(float(step != 3))  # origin


def function_past_the_tracer():
    class Scaled(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            size = torch.linalg.vector_norm(torch.full((4,), 3e38 if step == 3 else 1.0))  # origin
            model[0].weight.mul_(size / 2)

    model = mlp()
    optimizer = Scaled(model.parameters())
    for step in range(10):
        loss = mse(model, step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item().hex())


if __name__ == "__main__":
    run_case(globals())
