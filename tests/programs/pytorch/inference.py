"""Models that are only run. Each case runs in a `tbdbg.check` block of its own, and prints a line of JSON."""

import contextlib
import dataclasses
import io
import json
import sys
import threading

import numpy as np
import torch
from torch import nn

import tb_debugger_plugin as tbdbg


class Root(nn.Linear):
    """Gives NaN for a negative input."""

    def __init__(self, wrap=lambda output: output):
        super().__init__(4, 4)
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward(x.sqrt()))


@dataclasses.dataclass(slots=True)
class Prediction:
    scores: torch.Tensor


def batches(bad=2, value=-1.0):
    rows = torch.rand(4, 6, 4) + 0.1
    rows[bad, 3] = value
    return list(rows)


def infer(then, model=None, mode=torch.no_grad, **options):
    model = (Root() if model is None else model).eval()
    with mode():
        return [then(model(x)) for x in batches(**options)]


def train(model, optimizer=None, prepare=lambda x: x, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for x in batches(**{"value": 1.0, **options}):
        optimizer.zero_grad()
        model.train()(prepare(x)).square().mean().backward()
        optimizer.step()


def only_argmax():
    infer(lambda out: out.softmax(-1).argmax(-1), mode=torch.inference_mode)


def never_used():
    infer(lambda out: None, mode=contextlib.nullcontext)


def in_the_last_batch():
    infer(lambda out: out, bad=3)


def in_a_dict():
    infer(lambda out: out["scores"].max(1), Root(lambda out: {"ids": out.long(), "scores": out}))


def in_a_dataclass():
    infer(lambda out: out.scores.numpy(), Root(Prediction))


def sampling_raises():
    infer(lambda out: out.softmax(-1).multinomial(1))


def optimizer_is_never_used():
    model = Root()
    torch.optim.SGD(model.parameters(), 0.01)
    infer(lambda out: out.mean().item(), model)


def infinite_logits():
    infer(lambda out: out.sigmoid(), Root(lambda out: 1 / out.isfinite()))


def negative_variance():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[1].running_var[2] = -1
    infer(print, model)


def written_out_norm():
    model = Root(lambda out: out * (model.variance + 1e-5).rsqrt())
    model.register_buffer("variance", -torch.ones(4))
    infer(print, model, value=1.0)


def sampler(bad_step, in_model=False):
    model = Root(lambda out: out / model.level if in_model else out).eval()
    x = torch.rand(2, 4)
    with torch.no_grad():
        for level in torch.arange(20.0) - bad_step:
            model.level = level
            noise = model(x)
            x = (x - noise / (1 if in_model else level)).sin().abs() + 1
    x.numpy()


def sampler_begins_badly():
    sampler(0)


def sampler_goes_wrong():
    sampler(9)


def sampler_ends_badly():
    sampler(19)


def samplers_model_goes_wrong():
    sampler(10, in_model=True)


class KVCache:
    def __init__(self):
        self.keys, self.values, self.seen = [torch.empty(0, 4)], torch.zeros(30, 4), torch.tensor([0])


class Decoder(nn.Linear):
    def forward(self, x, cache):
        cache.keys[0] = torch.cat([cache.keys[0], x])
        cache.values.index_copy_(0, cache.seen, x * (len(cache.keys[0]) + cache.seen - 39).reciprocal())
        cache.seen += 1
        return super().forward(cache.values.half().sum(0, keepdim=True).float())


def with_a_cache():
    with torch.inference_mode():
        model, cache, token = Decoder(4, 8), KVCache(), torch.tensor([0])
        for _ in range(30):
            token = model(torch.eye(8, 4)[token], cache).argmax(-1)


def on_a_thread():
    (thread := threading.Thread(target=only_argmax)).start()
    thread.join()


def dumps_its_activations():
    def dump(output):
        torch.save(output, "output.pt")
        np.save("output.npy", output.numpy())
        return output

    infer(lambda out: out.argmax(), Root(dump), bad=3)
    assert torch.load("output.pt").isnan().any() and np.isnan(np.load("output.npy")).any()
    print("intact", file=sys.stderr)


def healthy():
    infer(lambda out: out.argmax(), value=1.0)


def healthy_sampler():
    sampler(-1)


def healthy_masked_logits():
    infer(lambda out: out.argmax(), Root(lambda out: out.masked_fill(out < 0, -torch.inf)), value=1.0)


def healthy_cleaned_outputs():
    infer(lambda out: (2 * out).where(out == out, 0).argmax())
    infer(lambda out: out.masked_fill_(out.isnan(), 0).sum().item() if out.isnan().any() else None)
    infer(lambda out: out.__setitem__(~out.isfinite(), 0))
    infer(lambda out: out[:3].argmax())


def healthy_cleaned_at_the_end():
    outputs = torch.cat(infer(lambda out: out))
    outputs[~outputs.isnan()].mean().item()


def healthy_mean_in_numpy():
    np.nanmean(infer(lambda out: out.mean().item()))


def healthy_mean_of_scalars():
    model = Root()
    train(model)
    scores = infer(lambda out: (out.sum() * 0) / (out.sum() * 0), model, value=1.0)
    torch.stack(scores).nanmean().item()


def healthy_cleaned_inputs():
    def fill(x):
        if torch.isnan(x).any():
            x[x.isnan()] = 1
        return x

    train(Root(), prepare=fill, value=torch.nan)
    train(Root(), prepare=lambda x: x if x.isfinite().all() else torch.where(x.isnan(), 1, x), value=torch.nan)


def healthy_dummy_passes():
    model = nn.Sequential(Root(), Root())
    for _ in range(2):
        model[1](model[0](torch.empty(1, 4).fill_(torch.nan))).flatten()
    train(model[0])


def healthy_dummy_pass_after_the_optimizer():
    model = Root()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with torch.no_grad():
        model(torch.empty(1, 4).fill_(-3e38))
    train(model, optimizer)


def validation():
    train(model := Root())
    infer(lambda out: out.argmax(), model)
    train(model)


def validation_comes_first():
    infer(lambda out: out.argmax(), model := Root())
    train(model)


def training():
    train(nn.Sequential(nn.Identity(), Root()), value=-1.0)


def dummy_pass_and_then_a_bad_output():
    model = Root().eval()
    for _ in range(2):
        model(torch.empty(1, 4).fill_(torch.nan))
    infer(lambda out: out.argmax(), model)


def run(case):
    torch.manual_seed(0)
    said, report = io.StringIO(), None
    with contextlib.redirect_stderr(said), contextlib.redirect_stdout(io.StringIO()):
        try:
            with tbdbg.check():
                globals()[case]()
        except tbdbg.Fault as fault:
            report = fault.report | {"text": str(fault)}
    print(json.dumps({"case": case, "report": report, "said": said.getvalue()}))


if __name__ == "__main__":
    if sys.argv[1] == "--bare":
        globals()[sys.argv[2]]()
    else:
        for each in sys.argv[1:]:
            run(each)
