"""A frame with every kind of variable. It prints the calls of its own methods that reading them has caused."""

import collections
import dataclasses
import enum
import pathlib

import numpy as np
import torch

import tb_debugger_plugin as tbdbg

RAN = []


def noisy(self, *arguments, **options):
    RAN.append(arguments)
    raise RuntimeError("the program's code ran")


METHODS = "__repr__ __str__ __len__ __iter__ __getitem__ __getattr__ __eq__ __bool__ __array__ __float__ items keys"


def trap(base):
    members = dict.fromkeys(METHODS.split(), noisy) | {"costly": property(noisy), "__hash__": object.__hash__}
    return type(f"Noisy{base.__name__}", (base,), members | {"__class__": property(noisy)})


class NoisyTensor(torch.Tensor):
    __torch_function__ = classmethod(noisy)
    __getattr__ = detach = __repr__ = noisy


@dataclasses.dataclass(slots=True)
class Config:
    rate: float = 0.25
    name: str = "small"


class Phase(enum.Enum):
    TRAIN = 1


Pair = collections.namedtuple("Pair", "left right")
LIMIT = 7


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 3)])
        self.config = Config()

    def forward(self, x, step=41):
        thing = trap(object)()
        vars(thing)["inner"] = np.arange(3)
        traps = [thing, trap(dict)(a=1), trap(list)([2]), trap(int)(3), trap(str)("s"), {trap(object)(): 4}]
        subclass = torch.ones(2).as_subclass(NoisyTensor)
        batch = collections.UserDict({"ids": torch.tensor([[1, 2]]), "it's": 5, 3: Pair(np.float32(1.5), None)})
        many = list(range(250))
        phase = Phase.TRAIN
        path = pathlib.Path("a")
        hub_token = "hf_private"
        bad = torch.tensor([1.0, float("nan")], dtype=torch.bfloat16)
        meta = torch.empty(4, device="meta")
        device, size = x.device, x.shape
        dates = np.zeros(2, "datetime64[D]")
        records = np.zeros(2, [("a", int), ("b", float)])
        large = torch.arange(2_000_000.0)
        loss = 12.5
        tbdbg.breakpoint()
        return self.blocks[0](x).sum()


model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(1):
    model(torch.ones(1, 2)).backward()
    optimizer.step()
print(RAN)
