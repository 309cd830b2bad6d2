"""Unusual kinds of tensor."""

import copy

import torch
from cases import run_case
from three_steps import device, mlp, show, train, x, y
from torch import nn
from torch.nn import functional as F


def subclass():
    model = mlp()

    class Tagged(torch.Tensor):
        pass

    tagged = x.as_subclass(Tagged)
    train(model, x=tagged)
    print(type(model(tagged[0])).__name__)


def strict_subclass():
    model = mlp()

    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is not F.linear:
                raise NotImplementedError(function)
            with torch._C.DisableTorchFunctionSubclass():
                return function(args[0].as_subclass(torch.Tensor), *args[1:])

    batches = [each.as_subclass(Strict) for each in x]
    train(model, lambda step: model(batches[step]).mean() + F.linear(batches[step], x[0]).mean())


def inference_mode():
    model = mlp()
    train(model)
    with torch.inference_mode():
        output = model(x[0] * 2)
        output += 1
        show(output, nn.BatchNorm1d(1).eval()(output))
    train(model)


def sparse():
    model = mlp()
    model.insert(0, nn.Embedding(9, 4, sparse=True))
    edges = torch.eye(8).to_sparse()
    same = nn.Identity()
    tokens = torch.arange(8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(
        model, lambda step: (same(edges * 2) @ model(tokens) + same(edges.to_sparse_csr()) @ y[step]).mean(), optimizer
    )


def complex_numbers():
    model = nn.Linear(4, 2, dtype=torch.complex64)
    train(model, lambda step: model(torch.fft.fft(x[step]).conj()).abs().mean())


def quantized():
    model = mlp()
    train(model)
    small = torch.ao.quantization.quantize_dynamic(copy.deepcopy(model).cpu(), dtype=torch.qint8)
    show(small(x[0].cpu()), nn.Identity()(torch.quantize_per_tensor(x[0].cpu(), 0.1, 0, torch.qint8)).dequantize())
    train(model)


def narrow_floats():
    class Narrow(nn.Module):
        def forward(self, z):
            return z.to(torch.float8_e4m3fn), z.to(torch.uint16), z[:0]

    model = mlp().bfloat16()
    rows = x.bfloat16()
    train(model, lambda step: model(Narrow()(rows[step].abs())[0].bfloat16()).mean())


def nested():
    model = mlp()
    rows = torch.nested.nested_tensor([x[0], x[1, :3]], layout=torch.jagged)
    train(model, lambda step: model(rows).values().mean())


def attention_fast_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    train(model, lambda step: model(x[step : step + 1]).square().mean())
    with torch.no_grad():
        show(model.eval()(x[:2], src_key_padding_mask=torch.arange(8).expand(2, 8) > 5))


def packed_sequences():
    model = nn.GRU(4, 1)
    rnn = nn.utils.rnn
    packed = rnn.pack_padded_sequence(x[:2], torch.tensor([8, 3], device="cpu"), batch_first=True)
    train(model, lambda step: rnn.pad_packed_sequence(model(packed)[0])[0].mean())


def linear_algebra():
    model = mlp()
    matrix = torch.randn(40, 40)

    def spectra():
        show(torch.linalg.svdvals(matrix), torch.linalg.eigvalsh(matrix), torch.nuclear_norm(matrix))

    class Spectral(torch.optim.SGD):
        def step(self):
            spectra()
            super().step()

    train(model, optimizer=Spectral(model.parameters()))
    spectra()


def shared_with_numpy():
    model = mlp()

    def compute(step):
        batch = x[step].cpu().clone()
        loss = model(torch.from_dlpack(batch.numpy()).to(device)).mean()
        scratch = nn.Identity()(torch.ones(2))
        scratch.resize_(64).untyped_storage().resize_(0)
        return loss

    train(model, compute)


def distributions():
    model = mlp()
    D = torch.distributions
    train(
        model, lambda step: D.kl_divergence(D.Normal(model(x[step]), 1), D.Normal(D.Gamma(2.0, 1.0).sample(), 2)).mean()
    )


def deterministic_algorithms():
    model = mlp()
    torch.use_deterministic_algorithms(True, warn_only=True)
    train(model, lambda step: model(torch.empty(8, 4).copy_(x[step]) + torch.empty_like(x[0]).normal_()).mean())
    model = nn.Linear(4, 1)
    train(model)


def default_dtype():
    torch.set_default_dtype(torch.float64)
    train(nn.Linear(4, 1), x=x.double(), y=y.double())


if __name__ == "__main__":
    run_case(globals())
