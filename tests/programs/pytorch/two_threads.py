"""Two threads that train a model each, and take turns within every step."""

import json
import threading

import torch
from cases import run_case
from torch import nn

torch.manual_seed(0)
first, second = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)) for _ in range(2))
turns = [threading.Semaphore(1), threading.Semaphore(0)]


def work(place, model, bad_step=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        turns[place].acquire()
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4)).mean()
        turns[1 - place].release()
        turns[place].acquire()
        (loss / (step != bad_step)).backward()  # origin
        optimizer.step()
        turns[1 - place].release()


def train_both(bad_step=None):
    other = threading.Thread(target=work, args=(1, second), daemon=True)
    other.start()
    work(0, first, bad_step)
    other.join()


def note_who_reads_gradients():
    """Print each kind of read: whether it was by the main thread, and whether of that thread's model."""
    reads = set()

    def read(weight):
        reads.add((threading.current_thread() is threading.main_thread(), weight is first[0].weight))
        return torch.Tensor.grad.__get__(weight)

    class Noted(nn.Parameter):
        grad = property(read, torch.Tensor.grad.__set__)

    first[0].weight.__class__ = second[0].weight.__class__ = Noted
    train_both()
    print(json.dumps(sorted(reads)))


def fault_on_the_main_thread():
    train_both(bad_step=2)
    print([each.tolist() for each in second.state_dict().values()])


if __name__ == "__main__":
    run_case(globals())
