"""Unusual ways to differentiate."""

import copy

import torch
from cases import run_case
from three_steps import mlp, show, train, x, y
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def jacfwd_and_hessian():
    model = mlp()
    train(model)
    show(torch.func.jacfwd(model)(x[0, 0]), torch.func.hessian(lambda z: model(z).sum())(x[0, 0]))
    train(model)


def dual_tensors():
    model = mlp()

    def compute(step):
        with forward_ad.dual_level():
            output = model(forward_ad.make_dual(x[step], x[0]) * 0.5) * 2
            return forward_ad.unpack_dual(output).tangent.square().mean()

    train(model, compute)


def vectorized_jacobian():
    model = mlp()
    train(model)
    show(jacobian(model, x[0], vectorize=True), jacobian(model, x[0], vectorize=True, strategy="forward-mode"))
    show(hessian(lambda z: model(z).square().sum(), x[0, 0], vectorize=True))
    train(model, lambda step: jacobian(model, x[step], create_graph=True, vectorize=True).square().mean())


def batched_gradients():
    model = mlp()
    train(model)
    show(*torch.autograd.grad(model(x[0]), list(model.parameters()), y, is_grads_batched=True))


def per_example_gradients():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        weights = {name: each.detach() for name, each in model.named_parameters()}
        each = vmap(grad(lambda w, row: functional_call(model, w, row).sum()), (None, 0))(weights, x[step])
        for name, weight in model.named_parameters():
            weight.grad = each[name].clamp(-1, 1).mean(0)
        optimizer.step()
    show(*model.parameters())


def vmapped_ensemble():
    model = mlp()
    weights, _ = torch.func.stack_module_state([model, copy.deepcopy(model)])
    call = torch.vmap(lambda w, z: torch.func.functional_call(model, w, z), (0, None))
    train(model, lambda step: call(weights, x[step]).square().mean(), torch.optim.Adam(weights.values()))


def meta_learning():
    model = mlp()

    def compute(step):
        weights = dict(model.named_parameters())

        def loss(w):
            return torch.func.functional_call(model, w, x[step]).square().mean()

        gradients = torch.autograd.grad(loss(weights), list(weights.values()), create_graph=True)
        return loss({name: w - 0.1 * g for (name, w), g in zip(weights.items(), gradients, strict=True)})

    train(model, compute)


def gradcheck():
    model = mlp()
    train(model)
    model.double()
    z = x[0, :1].double().requires_grad_()
    print(torch.autograd.gradcheck(model, z, check_forward_ad=True, check_batched_grad=True))


def anomaly_mode():
    model = mlp()
    with torch.autograd.detect_anomaly():
        train(model)


def saved_tensor_hooks():
    model = mlp()
    packed = []

    def pack(tensor):
        packed.append(1)
        return tensor.detach().bfloat16()

    with torch.autograd.graph.saved_tensors_hooks(pack, torch.Tensor.float):
        train(model)
    with torch.autograd.graph.save_on_cpu():
        train(model)
    print(len(packed))


def both_checkpoints():
    model = mlp()
    model.insert(2, nn.Dropout(0.5))
    train(model, lambda step: checkpoint(model[1:], model[0](x[step]), use_reentrant=True).mean())
    train(model, lambda step: checkpoint(model[1:], model[0](x[step]), use_reentrant=False).mean())


def offloaded_activations():
    """Each saved tensor can be unpacked only once."""
    model = mlp()

    def compute(step):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor.detach()], list.pop):
            return nn.functional.mse_loss(model(x[step]).relu(), y[step])

    train(model, compute)


def selective_checkpoint():
    model = mlp()
    kept = [torch.ops.aten.addmm.default, torch.ops.aten.mean.default]

    def contexts():
        return create_selective_checkpoint_contexts(kept)

    def part(z):
        return model(z * 2).mean() * 3

    train(model, lambda step: checkpoint(part, x[step], use_reentrant=False, context_fn=contexts))


def per_sample_weights():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    model = mlp()
    train(model)
    call_for_per_sample_grads(model)(x[0]).sum().backward()
    show(model[0].weight.grad_sample)


def custom_function():
    model = mlp()

    class Round(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda z: (z.round(), z.argmax()))
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.mark_non_differentiable(output[1]))
        backward = staticmethod(lambda ctx, gradient, _: gradient)

    train(model, lambda step: Round.apply(model(x[step]) * 9)[0].square().mean())
    show(torch.vmap(Round.apply)(x[0])[0])


def custom_op():
    model = mlp()

    @torch.library.custom_op("unusual::cube", mutates_args=())
    def cube(z: torch.Tensor) -> torch.Tensor:
        return z**3

    def keep(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    cube.register_autograd(lambda ctx, g: 3 * ctx.saved_tensors[0] ** 2 * g, setup_context=keep)
    train(model, lambda step: cube(model(cube(x[step]))).mean())


def hooks():
    model = mlp()
    calls = []
    model[0].register_full_backward_hook(lambda module, given, got: calls.append(len(got)))
    model[1].register_forward_hook(lambda module, args, output: output * 2)
    nn.modules.module.register_module_forward_pre_hook(lambda module, args: calls.append(type(module).__name__))
    model[2].weight.register_hook(lambda gradient: gradient.sign())
    train(model)
    print(calls)


def backward_by_keyword():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        output = model(x[step])
        torch.autograd.backward(tensors=[output, output.sum()], grad_tensors=[y[0], None], retain_graph=True)
        edge = torch.autograd.graph.get_gradient_edge(output.sum())
        show(*torch.autograd.grad(outputs=edge, inputs=model.parameters(), grad_outputs=torch.ones(())))
        nn.utils.clip_grad_norm_(parameters=model.parameters(), max_norm=1)
        optimizer.step()


if __name__ == "__main__":
    run_case(globals())
