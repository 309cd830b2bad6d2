"""Under `--on-fault skip`, a job ends with the bits of a twin that leaves the bad update out by itself."""

from torch_cases import BAD_GRADIENT, DIGITS, run_cases

# The twin notes the buffers ahead of each step. At the bad one it drops the gradients and puts the buffers back.
START = """
def note_buffers(model):
    global buffers
    buffers = [(each, each.clone()) for each in model.buffers() if each.is_floating_point()]
def drop_if_bad(model):
    if is_twin and not all(each.grad.isfinite().all() for each in model.parameters()):
        model.zero_grad()
        for buffer, earlier in buffers:
            buffer.copy_(earlier)
def finish(model, optimizer):
    slots = [each for state in optimizer.state.values() for each in state.values()]
    tensors = [*model.state_dict().values(), *slots, torch.rand(3)]
    assert all(each.isfinite().all() for each in tensors)
    found["result"] = [each.double().numpy().tobytes().hex() for each in tensors], random.random(), np.random.rand()
random.seed(0), np.random.seed(0)
"""
LOOP = """
model = Net()
optimizer, scaler = make_optimizer(model), torch.amp.GradScaler("cpu", 4.0, enabled=scales)
for epoch in range(2):
    for number, (x, y) in enumerate(DataLoader(data, 8, shuffle=True, collate_fn=lambda each: default_collate(each))):
        if number % 2 == 0:
            note_buffers(model)
        scaler.scale(compute(model, x, y)).backward()
        if number % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            drop_if_bad(model)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
finish(model, optimizer)
"""
TRAINER = """
import transformers
class Task(Net):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(x), labels)}
class Twin(transformers.TrainerCallback):
    def on_step_begin(self, *args, model, **kwargs):
        note_buffers(model)
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        drop_if_bad(model)
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=8, gradient_accumulation_steps=2, report_to=[], save_strategy="no",
    use_cpu=True, disable_tqdm=True, num_train_epochs=2, learning_rate=0.01)
rows = [{"x": x, "labels": int(y)} for x, y in data]
trainer = transformers.Trainer(Task(), arguments, train_dataset=rows, callbacks=[Twin()])
trainer.train()
finish(trainer.model, trainer.optimizer)
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch, index):
        if index % 2 == 0:
            note_buffers(self)
        return compute(self.net, *batch)
    def on_before_optimizer_step(self, optimizer):
        drop_if_bad(self)
    def configure_optimizers(self):
        return make_optimizer(self)
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=1.0, **options)
trainer.fit(model := Task(), DataLoader(data, 8, shuffle=True))
finish(model, trainer.optimizers[0])
"""
CASES = {
    "a bad loss": ("scales = False", LOOP),
    "a bad gradient": (BAD_GRADIENT, "scales = False", LOOP),
    "a scaler": ("scales = True", LOOP),
    "a Trainer": TRAINER,
    "Lightning": LIGHTNING,
}


def test_training_goes_on_as_if_the_bad_update_had_been_left_out(warm, script):
    command = "tb-debugger", "check", "--on-fault", "skip", "--save", "stops"
    skipped = run_cases(warm, script, CASES, DIGITS, "is_twin = False", START, command=command, status=3)
    twins = run_cases(warm, script, CASES, DIGITS, "is_twin = True", START)
    assert [name for name in CASES if skipped[name]["result"] != twins[name]["result"]] == []
    assert skipped["a Trainer"]["stderr"].count("It is in example 53 of") == 2 * len(CASES)
