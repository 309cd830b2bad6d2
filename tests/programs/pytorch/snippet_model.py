"""The model that the docs' snippet restores. Run as a script, it prints its losses and fails at step 3."""

import torch

model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
loss_function = torch.nn.MSELoss()
if __name__ == "__main__":
    for step in range(4):
        optimizer.zero_grad()
        loss = loss_function(model(torch.randn(5, 3)), torch.randn(5, 1))
        print(loss.item().hex())
        (loss + (model[0].bias * (step < 3)).norm().sqrt() * 0).backward()
        optimizer.step()
