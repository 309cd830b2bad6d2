"""A script whose outputs and model are freed without the garbage collector, as soon as it lets go of them."""

import gc
import weakref

from three_steps import mlp, train, x


def compute(step):
    outputs.append(weakref.ref(output := model(x[step])))
    return output.mean()


gc.disable()
outputs = []
model = mlp()
train(model, compute)
earlier = weakref.ref(model)
model = None
print([each() for each in (*outputs, earlier)])
