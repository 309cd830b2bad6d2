"""Two threads train a model each."""

import json

from support.harness import free_port

from tb_debugger_plugin.schema.catalog import BEFORE_UPDATE

TWO_THREADS = """
import json, threading, torch
from torch import nn
torch.manual_seed(0)
first, second = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)) for _ in range(2))
turns = [threading.Semaphore(1), threading.Semaphore(0)]
def work(place, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        turns[place].acquire()
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4)).mean()
        turns[1 - place].release()
        turns[place].acquire()
        (loss / ((place, step) != bad)).backward()  # origin
        optimizer.step()
        turns[1 - place].release()
def run():
    other = threading.Thread(target=work, args=(1, second), daemon=True)
    other.start()
    work(0, first)
    other.join()
"""


def test_a_stop_reads_no_gradient_that_another_thread_may_be_writing(board, debug):
    source = """
    reads, read = set(), torch.Tensor.grad.__get__
    def noted(weight):
        reads.add((threading.current_thread() is threading.main_thread(), weight is first[0].weight))
        return read(weight)
    class Noted(nn.Parameter):
        grad = property(noted, torch.Tensor.grad.__set__)
    bad, first[0].weight.__class__, second[0].weight.__class__ = None, Noted, Noted
    run()
    print(json.dumps(sorted(reads)))
    """
    program = debug("torch", TWO_THREADS, source, flags=["--break-on", "nonfinite"])
    board.next_stop()
    board.break_at(BEFORE_UPDATE)
    for _ in range(7):
        board.go("continue")
    board.command("detach")
    assert program.result() == [[False, False], [True, True]]


def test_a_fault_on_one_thread_is_found_and_skipping_it_leaves_the_other_alone(warm, script, tmp_path):
    path = script(TWO_THREADS, "bad = 0, 2\nrun()\nprint([each.tolist() for each in second.state_dict().values()])")
    warm("torch", "tb-debugger", "check", "--report=report.json", path).finish(3)
    report = json.loads((tmp_path / "report.json").read_text())
    assert path.read_text().splitlines()[report["origin"]["line"] - 1].endswith("# origin")
    assert "Several threads" in report["caveat"]
    flags = "--no-wait", "--break-on=nonfinite", f"--address=localhost:{free_port()}"
    assert warm("torch", "tb-debugger", "run", *flags, path).finish() == warm("torch", path).finish()
