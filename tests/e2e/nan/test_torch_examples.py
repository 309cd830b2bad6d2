"""Example 53 is the guilty one in every program here, so any other index is a wrong one."""

import json

import numpy as np
import pytest
from support.harness import BIN, free_port
from torch_cases import BAD_GRADIENT, DIGITS, run_cases

import tb_debugger_plugin as tbdbg

SHUFFLED = "train(DataLoader(data, 16, shuffle=True))"
AUGMENTED = """
class Noisy(Dataset):
    def __len__(self):
        return len(X)
    def __getitem__(self, index):
        return transform(X[index]) * torch.rand(1, 8, 8), Y[index]
data, transform = Noisy(), nn.Dropout(0.1)
"""
GAN = """
generator, noise = nn.Linear(4, 64, bias=False), torch.rand(16, 4)
compute = lambda model, x, y: model(x).mean() - model(generator(noise.clone()).view_as(x)).mean()
"""


def changing(how):
    return f"train({how} for x, y in DataLoader(data, 16, shuffle=True))"


def collating(how):
    return f"train(DataLoader(data, 16, shuffle=True, collate_fn=lambda pairs: default_collate({how})))"


KNOWN = {
    "shuffled": SHUFFLED,
    "workers": "train(DataLoader(data, 8, shuffle=True, num_workers=2, prefetch_factor=3))",
    "a second epoch of persistent workers": """
        loader = DataLoader(data, 8, shuffle=True, num_workers=2, persistent_workers=True)
        next(iter(loader))
        train(loader)
    """,
    "nested subsets": "train(DataLoader(Subset(random_split(data, [96, 0])[0], range(95, -1, -1)), 16, shuffle=True))",
    "a distributed sampler": """
        samplers = [DistributedSampler(data, 2, rank) for rank in (0, 1)]
        train(DataLoader(data, 8, sampler=next(each for each in samplers if 53 in each)))
    """,
    "batches of one": "train(DataLoader(data, 1, sampler=range(50, 60)))",
    "a batch sampler that indexes the data set": """
        train(DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 16, False)))
    """,
    "accumulation": "train(DataLoader(data, 8), passes=4)",
    "a bad gradient": (BAD_GRADIENT, SHUFFLED),
    "a bad gradient under accumulation": (BAD_GRADIENT, "train(DataLoader(data, 8), passes=4)"),
    "a NaN in the data": ("X[53, 0, 2, 2] = torch.nan", SHUFFLED),
    "a NaN in the labels": """
        X[53], Y = 1, torch.rand(96, 10)
        Y[53, 3] = torch.nan
        train(DataLoader(TensorDataset(X, Y), 16, shuffle=True))
    """,
    "a NaN from the loop's own op": changing("(x / x.amax((1, 2, 3), keepdim=True), y)"),
    "a cast": changing("(x.double().float(), y)"),
    "a scaled input": changing("(x * 3, y)"),
    "a loop that reverses": changing("(x.flip(0), y.flip(0))"),
    "a loop that filters": changing("(x[y != (Y[53] + 1) % 10], y[y != (Y[53] + 1) % 10])"),
    "a loop that augments": changing("(x * torch.rand_like(x), y)"),
    "a loop that splits": """
        train((part for x, y in DataLoader(data, 32, shuffle=True) for part in zip(x.chunk(4), y.chunk(4))), passes=4)
    """,
    "a collate_fn that sorts": collating("sorted(pairs, key=lambda pair: int(pair[1]))"),
    "a collate_fn that shuffles": collating("random.Random(1).sample(pairs, len(pairs))"),
    "a collate_fn that filters": collating("[pair for pair in pairs if pair[1] != (Y[53] + 1) % 10]"),
    "a collate_fn over an augmenting data set": (AUGMENTED, collating("pairs")),
    "a validation loader beside it": """
        def batches():
            for batch in DataLoader(data, 16, shuffle=True):
                with torch.no_grad():
                    model(next(iter(DataLoader(TensorDataset(X[:40]), 16)))[0])
                yield batch
        train(batches())
    """,
    "a program that dies of it": """
        def compute(model, x, y):
            assert not (loss := F.cross_entropy(model(x), y)).isnan()
            return loss
        train(DataLoader(data, 16, shuffle=True))
    """,
    "a table ahead of the batch": """
        class Net(Net):
            def forward(self, table, x):
                return super().forward(x) + table.sum()
        make_model, compute = Net, lambda model, x, y: F.cross_entropy(model(torch.ones(3, 5), x), y)
        train(DataLoader(data, 16, shuffle=True))
    """,
    "mixed precision": ('compute = torch.autocast("cpu", torch.bfloat16)(compute)', SHUFFLED),
    "a compiled model": ('make_model = lambda: torch.compile(Net(), backend="eager")', SHUFFLED),
    "a compiled function": ('compute = torch.compile(compute, backend="eager")', SHUFFLED),
    "tokens with time first": """
        tokens = torch.randint(1, 50, (96, 12))
        tokens[53, 4] = 0
        class Words(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.rnn = nn.Embedding(50, 4, padding_idx=0), nn.RNN(4, 50)
            def forward(self, x):
                x = self.embed(x)
                return self.rnn(x / x.norm(dim=-1, keepdim=True))[0].flatten(0, 1)
        make_model = Words
        train((each[:, :-1].t(), each[:, 1:].t().flatten()) for each in DataLoader(tokens, 8, shuffle=True))
    """,
}
# Only running the pass again without some rows can tell these.
NEED_TRIALS = {
    "a model that reorders its rows": """
        class Net(Net):
            def forward(self, x):
                return super().forward(x.roll(3, 0)).roll(-3, 0)
        make_model = Net
        train(DataLoader(data, 16, shuffle=True))
    """,
    "a real image beside a GAN's noise": (GAN, "train(DataLoader(data, 16, shuffle=True))"),
    "an origin that has no rows": """
        X[53] = 1e-30
        least = lambda model, x: (x.sum((1, 2, 3)) - 1 + model.fc.bias[0]).min()
        compute = lambda model, x, y: F.cross_entropy(model(x), y) + least(model, x).log()
        train(DataLoader(data, 16, shuffle=True))
    """,
}
# A row is matched with its loader in the same way under either, so tracing needs only the ways to find the row.
TRACED = [
    name for name in KNOWN if not any(word in name for word in ("loop that", "collate_fn", "sampler", "compiled"))
]
NOT_KNOWN = {
    "no loader": ("train(zip(X.split(16), Y.split(16)))", "did not come from a DataLoader"),
    "a stream": (
        """
        class Stream(IterableDataset):
            def __iter__(self):
                return zip(X.flip(0), Y.flip(0))
        train(DataLoader(Stream(), 16))
        """,
        "iterable data set",
    ),
    "workers in any order": ("train(DataLoader(data, 16, num_workers=2, in_order=False))", "were not seen"),
    "two loaders joined": (
        """
        pairs = zip(DataLoader(TensorDataset(X[:48], Y[:48]), 8), DataLoader(TensorDataset(X[48:], Y[48:]), 8))
        train((torch.cat([a[0], b[0]]), torch.cat([a[1], b[1]])) for a, b in pairs)
        """,
        "joined, mixed or changed",
    ),
    "two loaders side by side": (
        """
        compute = lambda model, x, y, other: F.cross_entropy(model(x), y) + model(other).mean()
        pairs = zip(DataLoader(TensorDataset(X[:48], Y[:48]), 16), DataLoader(X[48:], 16))
        train((x, y, other * torch.rand_like(other)) for (x, y), other in pairs)
        """,
        "several batches",
    ),
    "a GAN's noise": ((GAN, "X[53], noise[3] = 1, 0", SHUFFLED), "came from no DataLoader"),
    "mixup": (
        """
        X[53] = torch.nan
        compute = lambda model, x, y, z: F.cross_entropy(out := model(x), y) + F.cross_entropy(out, z)
        train(((x + x.roll(1, 0)) / 2, y, y.roll(1)) for x, y in DataLoader(data, 16, shuffle=True))
        """,
        "mixes the examples",
    ),
    "a loop that reorders and augments": (changing("((x * torch.rand_like(x)).flip(0), y.flip(0))"), "joined, mixed"),
    "a collate_fn that sorts an augmenting data set": (
        (AUGMENTED, "Y[:] = 0", collating("sorted(pairs, key=lambda pair: float(pair[0].sum()))")),
        "collate_fn",
    ),
}


def guilty_rows_are_blank(report):
    """The saved batch is the one that the rows are counted in."""
    images = tbdbg.load(report["saved"]).batch["input"].astype(np.float32)
    return [each["row"] for each in report["examples"]] == np.flatnonzero(~(images > 1e-9).any((1, 2, 3))).tolist()


@pytest.mark.parametrize("trace_ops", [False, True], ids=["replayed", "traced"])
def test_a_fault_names_the_guilty_example_or_says_why_it_cannot(warm, script, trace_ops):
    known = {name: KNOWN[name] for name in TRACED} if trace_ops else KNOWN | NEED_TRIALS
    cases = known | {name: source for name, (source, _) in NOT_KNOWN.items()}
    results = run_cases(warm, script, cases, DIGITS, options={"trace_ops": trace_ops})
    reports = {name: each["report"] for name, each in results.items()}
    notes = {name: each["examples_note"] for name, each in reports.items()}
    indices = {name: [each["index"] for each in report["examples"]] for name, report in reports.items()}
    assert {name: notes[name] for name in known if indices[name] != [53]} == {}
    assert {name: notes[name] for name, (_, why) in NOT_KNOWN.items() if why not in notes[name]} == {}
    assert all(set(indices[name]) == {None} for name in NOT_KNOWN)
    for name in ("accumulation", "a bad gradient under accumulation"):
        assert reports[name]["examples"] == [{"row": 53 % 8, "index": 53, "part": 53 // 8 % 4}]
    without_a_blank = ("NaN", "mixup", "tokens", "side by side", "table", "a GAN's noise")
    assert [
        name for name in cases if not (any(map(name.count, without_a_blank)) or guilty_rows_are_blank(reports[name]))
    ] == []
    assert "the whole TensorDataset behind the Subset" in notes["nested subsets"]
    batch = tbdbg.load(reports["a scaled input"]["saved"]).batch
    assert list(batch) == ["input", "labels", "loaded.0", "loaded.1"]
    assert np.array_equal(batch["input"], batch["loaded.0"] * 3) and np.array_equal(batch["labels"], batch["loaded.1"])


def test_several_examples_come_worst_first_and_bad_weights_blame_none(warm, script):
    cases = {
        "several": "X[53] = 1\nX[50, 0, 0, 0] = X[61, 0, 0] = torch.nan\ntrain(DataLoader(data, 16))",
        "harmless ones beside it": """
            Z = torch.rand(96, 10)
            X[53], Z[[50, 53, 61], 0], Z[53, 1] = 1, torch.nan, torch.nan
            compute = lambda model, x, z: (model(x) - z)[:, 1:].mean()
            train(DataLoader(TensorDataset(X, Z), 16))
        """,
        "the code": "compute = lambda model, x, y: (model(x) - 99).log().mean()\n" + SHUFFLED,
        "the optimizer": "make_optimizer = lambda model: torch.optim.SGD(model.parameters(), torch.inf)\n"
        "train(DataLoader(data, 16))",
    }
    reports = {name: each["report"] for name, each in run_cases(warm, script, cases, DIGITS, options={}).items()}
    indices = {name: [each["index"] for each in report["examples"]] for name, report in reports.items()}
    assert indices == {"several": [61, 50], "harmless ones beside it": [53], "the code": [], "the optimizer": []}
    assert "look at the weights or the code" in reports["the code"]["examples_note"]
    assert "began in the weights" in reports["the optimizer"]["examples_note"]


TRAINER = """
import transformers
tokens = [torch.randint(2, 50, (int(length),)).tolist() for length in torch.randint(4, 9, (96,))]
tokens[53][2] = 1
class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.fc = nn.Embedding(50, 4, padding_idx=1), nn.Linear(4, 10)
    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        return {"loss": F.cross_entropy(self.fc((x / x.norm(dim=-1, keepdim=True)).mean(1)), labels)}
def pad(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in rows], batch_first=True)
    return {"input_ids": ids, "labels": torch.tensor([each["labels"] for each in rows])}
def fit(rows, collate):
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=4, gradient_accumulation_steps=3, report_to=[], save_strategy="no",
        use_cpu=True, disable_tqdm=True, num_train_epochs=1)
    examples = [{"input_ids": each, "labels": int(label)} for each, label in zip(rows, Y)]
    transformers.Trainer(Words(), arguments, collate, examples).train()
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch, index):
        return compute(self.net, *batch)
    def validation_step(self, batch, index):
        self.net(batch[0])
    def configure_optimizers(self):
        return make_optimizer(self)
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0, **options)
trainer.fit(Task(), DataLoader(data, 8, shuffle=True), DataLoader(TensorDataset(X[:16]), 8))
"""


def test_a_trainer_names_the_guilty_example(warm, script):
    cases = {
        "the Trainer's own collator": (TRAINER, "fit([each[:4] for each in tokens], None)"),
        "a Trainer that pads": (TRAINER, "fit(tokens, pad)"),
        "Lightning": LIGHTNING,
    }
    reports = {name: each["report"] for name, each in run_cases(warm, script, cases, DIGITS, options={}).items()}
    assert {
        name: each["examples_note"] for name, each in reports.items() if [e["index"] for e in each["examples"]] != [53]
    } == {}
    report = reports["a Trainer that pads"]
    batch = tbdbg.load(report["saved"]).batch
    assert set(batch) == {"input.input_ids", "input.labels", "loaded.input_ids", "loaded.labels"}
    assert batch["input.input_ids"][report["examples"][0]["row"], 2] == 1


def test_keras_on_torch_names_the_guilty_example_among_its_arrays(warm, script):
    keras = """
    import keras
    keras.utils.set_random_seed(0)
    scale = keras.layers.Lambda(lambda x: x / keras.ops.max(x, (1, 2, 3), keepdims=True))
    layers = [scale, keras.layers.Flatten(), keras.layers.Dropout(0.2), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((1, 8, 8)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    """
    cases = {
        "arrays": "model.fit(X.numpy(), Y.numpy(), 16, verbose=0)",
        "a split": "model.fit(X.double().numpy(), Y.numpy(), 16, validation_split=0.25, verbose=0)",
        "a loader": "model.fit(DataLoader(data, 16, shuffle=True), verbose=0)",
    }
    results = run_cases(warm, script, cases, DIGITS, keras, framework="keras-torch", options={})
    for report in (each["report"] for each in results.values()):
        assert [each["index"] for each in report["examples"]] == [53], report["examples_note"]
        assert guilty_rows_are_blank(report)
        assert tbdbg.load(report["saved"]).batch["labels"].shape == (16,)


def test_only_the_rank_that_had_the_example_names_it(spawn, script, tmp_path):
    source = """
    torch.distributed.init_process_group("gloo")
    make_model = lambda: nn.parallel.DistributedDataParallel(Net())
    train(DataLoader(data, 8, sampler=DistributedSampler(data)))
    """
    launcher = BIN / "torchrun", "--nproc-per-node=2", f"--master-port={free_port()}", "--no-python"
    spawn(*launcher, BIN / "tb-debugger", "check", "--save", "stops", script(DIGITS, source)).finish(1)
    report = json.loads((tmp_path / "tb-debugger-report.json").read_text())
    assert [each["index"] for each in report["examples"]] == [53]
    parts = sorted(map(tbdbg.load, (tmp_path / "stops").glob("stop-*")), key=lambda each: len(each.report["examples"]))
    assert [len(each.report["examples"]) for each in parts] == [0, 1]
    assert "another rank" in parts[0].report["examples_note"] and parts[0].batch["input"].shape == (8, 1, 8, 8)
