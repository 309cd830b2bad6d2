"""Rewritten and miswritten versions of `compared_classifier.py`: a function's name, then that program's options."""

import os
import signal

import compared_classifier
import torch
from compared_classifier import Model, make_optimizer, parser, x, y
from torch import nn

import tb_debugger_plugin as tbdbg


def batch(step):
    rows = slice(8 * step, 8 * step + 8)
    return torch.tensor(x[rows]), torch.tensor(y[rows]).long()


def loss_of(model, inputs, labels, **settings):
    return nn.functional.cross_entropy(model(inputs), labels, **settings)


def train(model, optimizer=None, steps=range(8), loss_of=loss_of):
    optimizer = optimizer or make_optimizer(model, options)
    for step in steps:
        loss = loss_of(model, *batch(step))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def build():
    model = Model(options)
    return model, make_optimizer(model, options)


# Other structures.


def renamed():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layers = compared_classifier.Model(options).children()
            self.first, self.scale, self.kink, self.drop, self.shift, self.last = layers

        def forward(self, x):
            return self.last(self.shift(self.drop(self.kink(self.scale(self.first(x))))))

    train(Model())


def tanh_ahead_of_head():
    class Model(compared_classifier.Model):
        def forward(self, x):
            x = self.shift(self.drop(self.act(self.norm(self.hidden(x)))))
            return self.head(x.tanh())  # head

    train(Model(options))


def compiled_ddp():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    train(torch.compile(nn.parallel.DistributedDataParallel(Model(options)), backend="eager"))


def ranks():
    torch.distributed.init_process_group("gloo")
    x[:] += torch.distributed.get_rank()
    train(nn.parallel.DistributedDataParallel(Model(options)))


def batch_norm():
    model = Model(options)
    model.norm = nn.BatchNorm1d(options.width, momentum=options.momentum)
    train(model)


def loss_scale():
    model, optimizer = build()
    scaler = torch.amp.GradScaler("cpu", 256.0)
    for step in range(8):
        inputs, labels = batch(step)
        with torch.autocast("cpu", torch.float16):
            logits = model(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def bfloat16_weights():
    train(Model(options).bfloat16(), loss_of=lambda model, inputs, labels: loss_of(model, inputs.bfloat16(), labels))


def sgd():
    model = Model(options)
    train(model, torch.optim.SGD(model.parameters(), options.rate))


def sgd_by_hand():
    model = Model(options)
    for step in range(8):
        loss = loss_of(model, *batch(step))
        model.zero_grad()
        loss.backward()
        for each in model.parameters():
            each.data.sub_(options.rate * each.grad)


# Other schedules.


def validation():
    model, optimizer = build()
    for steps in (range(1), range(1, 8)):
        model.eval()
        for at in range(3):
            model(torch.tensor(x[at : at + 5]))
        model.train()
        train(model, optimizer, steps)


def calls_ahead_of_optimizer():
    model = Model(options)
    for _ in range(options.calls):
        model(torch.tensor(x))
    train(model)


def saving():
    model, optimizer = build()
    train(model, optimizer, range(4))
    torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")
    train(model, optimizer, range(4, 8))


def resumed():
    model, optimizer = build()
    weights, state = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
    if not options.lose_state:
        optimizer.load_state_dict(state)
    train(model, optimizer, range(4, 8))


def rebuilt():
    model, optimizer = build()
    train(model, optimizer, range(1))
    weights, state = model.state_dict(), optimizer.state_dict()
    model, optimizer = build()
    model.load_state_dict(weights)
    if not options.lose_state:
        optimizer.load_state_dict(state)
    train(model, optimizer, range(1, 8))


# Everyday bugs.


def left_in_eval_mode():
    model, optimizer = build()
    train(model, optimizer, range(1))
    model.eval()
    train(model, optimizer, range(1, 8))


def no_zero_grad():
    model, optimizer = build()
    for step in range(8):
        loss_of(model, *batch(step)).backward()
        optimizer.step()


def label_smoothing():
    train(Model(options), loss_of=lambda *arguments: loss_of(*arguments, label_smoothing=0.1))


def reversed_labels():
    train(Model(options), loss_of=lambda model, inputs, labels: loss_of(model, inputs, labels.flip(0)))


def only_head_optimized():
    model = Model(options)
    train(model, make_optimizer(model.head, options))


def edited_bias():
    model, optimizer = build()
    train(model, optimizer, range(1))
    model.head.bias.data += 1
    train(model, optimizer, range(1, 8))


# What may disturb a recording.


def failing():
    model, optimizer = build()
    train(model, optimizer, range(1))
    loss_of(model, *batch(1))
    raise AssertionError("in the middle of step 1")


def killed():
    train(*build(), range(2))
    os.kill(os.getpid(), signal.SIGKILL)


def own_requests():
    tbdbg.attach(options.address)
    model, optimizer = build()
    for step in range(8):
        loss = loss_of(model, *batch(step))
        optimizer.zero_grad()
        loss.backward()
        with tbdbg.check():
            optimizer.step()
            tbdbg.breakpoint()
            tbdbg.step()


if __name__ == "__main__":
    parser.add_argument("case")
    parser.add_argument("--momentum", type=float, default=0.1)
    parser.add_argument("--calls", type=int, default=1)
    parser.add_argument("--address")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    globals()[options.case]()
