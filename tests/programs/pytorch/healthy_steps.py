"""Training that comes close to a fault, and has none."""

import torch
from cases import run_case
from torch import nn
from torch.nn import functional as F
from toy import adam, mlp, mse, train, train_with_scaler, x, y


def scaler():
    train_with_scaler(mlp())


def fused_scaler():
    model = mlp()
    train_with_scaler(model, optimizer=adam(model, fused=True))


def scaler_whose_overflows_are_read():
    train_with_scaler(mlp(), reads_norm=True)


def nan_that_reaches_nothing():
    model = mlp()
    train(model, lambda step: (x.log(), model(x[step]).mean())[1])


def sum_that_overflows():
    model = mlp()
    train(model, lambda step: (model(x[step]) + 3e38).clamp(max=1).mean())


def control_flow_and_tied_weights():
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), nn.LSTM(4, 4), nn.Dropout()])
    model[1].weight = model[0].weight
    train(model, lambda step: model[3](model[2](model[int(x[step].sum() > 0)](x[step]))[0]).square().mean())


def vmap():
    model = mlp()
    train(model, lambda step: torch.vmap(model)(x[step]).mean())


def missing_targets_that_are_masked_first():
    model = mlp()
    y[:, 0] = torch.nan
    train(model, lambda step: F.mse_loss(model(x[step])[keep := ~y[step].isnan()], y[step][keep]))


def guarded_mean_and_a_best_loss():
    model = mlp()
    optimizer = adam(model)
    best = torch.tensor(torch.inf)
    for step in range(10):
        loss = mse(model, step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item().hex())
        with torch.no_grad():
            validation = model(x[0])[:0].mean().nan_to_num()
        print(best.item(), bool(validation < best), bool(best.isfinite()))


if __name__ == "__main__":
    run_case(globals())
