"""Stand-ins for libraries that the debugger has never met. A test installs this file where libraries are."""

import torch


class Engine:
    """It moves each gradient into a bucket, raises if one comes twice, and skips a non-finite update by itself."""

    def __init__(self, optimizer, is_on_node=False):
        self.optimizer, self.buckets, self.nodes = optimizer, {}, []
        for weight in optimizer.param_groups[0]["params"]:
            if is_on_node:
                self.nodes.append(weight.expand_as(weight).grad_fn.next_functions[0][0])
                self.nodes[-1].register_hook(lambda *_, weight=weight: self.take(weight))
            else:
                weight.register_post_accumulate_grad_hook(self.take)

    def take(self, weight):
        assert weight not in self.buckets, "a gradient was computed twice"
        self.buckets[weight], weight.grad = weight.grad, None

    def step(self):
        for weight, gradient in self.buckets.items():
            weight.grad = gradient.nan_to_num(0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.buckets.clear()


class Monitor:
    """It writes a line for each forward pass."""

    def __init__(self, model):
        model.register_forward_hook(self.write)

    def write(self, *_):
        with open("monitor.log", "a") as file:
            file.write("pass\n")


def backward_as_a_pipeline_does(loss):
    """Throw the loss's numbers away, and call autograd's engine directly."""
    loss.data = torch.full((1,), torch.nan)
    torch.autograd.Variable._execution_engine.run_backward(
        tensors=(loss,),
        grad_tensors=(torch.ones_like(loss),),
        keep_graph=False,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    )
