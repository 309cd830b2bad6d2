"""Unusual programs that need `--device=cuda`."""

import torch
from cases import run_case
from three_steps import mlp, show, train, x, y
from torch import nn
from torch.nn import functional as F


def captured_step():
    model = mlp()
    model.insert(1, nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        train(model, optimizer=optimizer)
    torch.cuda.synchronize()
    batch = x[0].clone()
    graph = torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = F.mse_loss(model(batch * 2), y[0])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    for step in range(3):
        batch.copy_(x[step])
        graph.replay()
        show(loss, *model.buffers())


def graphed_callables():
    train(torch.cuda.make_graphed_callables(mlp(), (x[0].clone(),)))


def graph_captured_in_forward():
    class Cached(nn.Linear):
        graph = None

        def forward(self, z):
            if self.graph is None:
                self.given = z.clone()
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph):
                    self.got = self.inner(self.given)
            self.given.copy_(z)
            self.graph.replay()
            return super().forward(self.got.clone())

    model = Cached(4, 1)
    model.inner = nn.Tanh()
    train(model)


def side_streams_and_pinned_memory():
    model = mlp()
    side = torch.cuda.Stream()
    host = x.cpu().pin_memory()

    def compute(step):
        with torch.cuda.stream(side):
            batch = host[step].cuda(non_blocking=True) * 2
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        return model(batch).mean()

    train(model, compute)


def split_over_host_and_device():
    model = mlp()
    model[0].cpu()
    train(model, lambda step: model[1:](model[0](x[step].cpu()).cuda()).mean())


def data_parallel():
    train(nn.DataParallel(mlp(), [0, 0]))


def loss_scaler():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler()
    for step in range(9):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = F.mse_loss(model(x[step % 3]), y[step % 3])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    show(*model.parameters(), torch.tensor(scaler.get_scale()))


def nccl():
    model = mlp()
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(model, [0])
    train(model)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_case(globals())
