"""Single calls of attention. The argument is a function's name."""

import sys

import torch


def too_large():
    class Wide(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, super().forward(x), is_causal=True)

    Wide(1, 1)(torch.zeros(1100, 1, 512, 1))


def fast_path():
    class Own(torch.nn.TransformerEncoderLayer):
        def forward(self, x):
            return super().forward(x)

    fused = torch._transformer_encoder_layer_fwd
    calls = []
    torch._transformer_encoder_layer_fwd = lambda *arguments: calls.append(1) or fused(*arguments)
    with torch.no_grad():
        Own(8, 2, batch_first=True).eval()(torch.ones(1, 3, 8))
    print(len(calls))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
