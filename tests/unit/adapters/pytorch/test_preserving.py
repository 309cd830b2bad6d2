"""What a second run of the user's code changes is put back, and what cannot be is refused or named."""

import argparse
import array
import collections
import csv
import dataclasses
import functools
import io
import itertools
import logging
import queue
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tb_debugger_plugin.adapters.pytorch.replay import walk
from tb_debugger_plugin.adapters.pytorch.replay.guard import CannotReplay
from tb_debugger_plugin.adapters.pytorch.replay.preserving import preserving

total = 0


class Model(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)


@dataclasses.dataclass
class Record:
    count: int = 0


class Slotted:
    __slots__ = ("__count", "later")

    def __init__(self):
        self.__count = 0

    def __call__(self):
        self.__count += 1
        was_set, self.later = hasattr(self, "later"), True
        return self.__count + was_set


class Counted:
    count = 0

    @functools.cached_property
    def unit(self):
        return 1


class Inheriting(Counted):
    def __call__(self):
        Counted.count += self.unit
        return Counted.count


def in_global():
    global total
    total += 1
    return total


def in_closure():
    count = 0

    def advance():
        nonlocal count
        return (count := count + 1)

    return advance


def in_default(seen=[]):  # noqa: B006
    seen.append(0)
    return len(seen)


def bump(holder):
    holder.count += 1
    return holder.count


def bump_item(holder):
    holder[0] += 1
    return int(holder[0])


def bump_data(tensor):
    tensor.data = tensor + 1
    return tensor.item()


def rotate(order):
    order.move_to_end(first := next(iter(order)))
    return first


def append(items):
    items.append(0)
    return len(items)


def call(function):
    return function()


def own_module():
    module = types.ModuleType("counts")
    module.__file__, module.count = __file__, 0
    return module


RESTORED = {
    "array": (lambda: np.zeros(2), bump_item),
    "view": (lambda: np.zeros((2, 2))[:, 1], bump_item),
    "typed array": (lambda: array.array("i", [0]), bump_item),
    "dataclass": (Record, bump),
    "namespace": (lambda: types.SimpleNamespace(count=0), bump),
    "arguments": (lambda: argparse.Namespace(count=0), bump),
    "library's object": (lambda: collections.UserList([0]), bump_item),
    "class": (lambda: type("Plain", (), {"count": 0}), bump),
    "base class": (Inheriting, call),
    "slots": (Slotted, call),
    "global": (lambda: in_global, call),
    "closure": (in_closure, call),
    "default": (lambda: in_default, call),
    "module": (own_module, bump),
    "partial": (lambda: functools.partial(bump, Record()), call),
    "deep": (lambda: [[{"a": ([[[Record()]]],)}]], lambda it: bump(it[0][0]["a"][0][0][0][0])),
    "counter": (collections.Counter, bump_item),
    "order": (lambda: collections.OrderedDict(a=1, b=1), rotate),
    "long list": (lambda: [0] * 600_000, append),
    "data": (lambda: torch.zeros(()), bump_data),
    "count": (lambda: itertools.count(1, 2), next),
    "count's method": (lambda: itertools.count().__next__, call),
    "iterator": (lambda: enumerate(zip([1, 2, 3], range(3), strict=True)), next),
    "iterator in a tuple": (lambda: (iter("abc"),), lambda it: next(it[0])),
    "random": (lambda: np.random.default_rng(0), lambda it: it.random()),
    "file to read": (lambda: io.BufferedReader(io.BytesIO(b"abc")), lambda it: it.read(1)),
}
if sys.version_info < (3, 14):
    RESTORED["cycle"] = lambda: itertools.cycle([1, 2, 3]), next


@pytest.mark.parametrize("case", RESTORED)
def test_state_goes_on_as_if_the_block_had_not_run(case):
    make, advance = RESTORED[case]
    model = Model(state=(state := make()))
    before = advance(model.state)
    with preserving([("model", model)], may_repeat=False):
        expected = advance(model.state)
        advance(model.state)
    assert model.state is state
    assert advance(model.state) == expected != before


def numbers():
    yield from range(9)


def filled_queue():
    items = queue.Queue()
    for number in range(9):
        items.put(number)
    return items


USED_UP = {
    "generator": (numbers, next),
    "wrapped generator": (lambda: itertools.islice(numbers(), 5), next),
    "generator in a loop": (numbers, lambda it: next(each for each in it)),
    "partial": (lambda: functools.partial(next, numbers()), call),
    "loader": (lambda: iter(DataLoader(range(9))), lambda it: next(it).item()),
    "queue": (filled_queue, lambda it: it.get()),
    "file": (io.StringIO, lambda it: it.write("a") and it.tell() - 1),
}


@pytest.mark.parametrize("case", USED_UP)
def test_what_cannot_be_restored_is_refused_or_named(case):
    make, take = USED_UP[case]
    model = Model(holder=types.SimpleNamespace(source=make(), count=0))
    with pytest.raises(CannotReplay, match=r"it uses Model\.holder\.source, "), preserving([("", model)], False):
        take(model.holder.source)
    assert take(model.holder.source) == 0
    with preserving([("", model)], may_repeat=True) as ran_twice:
        assert take(model.holder.source) == bump(model.holder)
    assert (ran_twice, model.holder.count) == (["Model.holder.source"], 0)


def test_a_file_is_not_appended_to_twice(tmp_path):
    model = Model(rows=csv.writer(text := io.StringIO()))
    with preserving([("", model)], may_repeat=False):
        with pytest.raises(CannotReplay, match=r"Model\.rows"):
            model.rows.writerow([1])
        with pytest.raises(CannotReplay, match=r"the file .*log"):
            (tmp_path / "log").open("a")
    assert not (text.getvalue() or (tmp_path / "log").exists())


def test_an_object_that_ran_twice_keeps_its_count_in_step_with_its_iterator():
    class Feeder:
        def __init__(self):
            self.left, self.source = 9, numbers()

        def take(self):
            self.left -= 1
            return next(self.source)

    model = Model(feeder=Feeder())
    with preserving([("", model)], may_repeat=True):
        model.feeder.take()
    assert model.feeder.left == len(list(model.feeder.source)) == 8


def test_holding_and_logging_repeat_nothing(caplog):
    log = logging.getLogger("model")
    model = Model(log=log, held=[make() for make, _ in USED_UP.values()], text=io.StringIO())
    with preserving([("", model)], may_repeat=False) as ran_twice:
        model.log.error("again")
        assert isinstance(model.text, io.StringIO)
        assert not model.text.closed
    log.error("once")
    assert (ran_twice, caplog.messages) == ([], ["once"])


def test_another_threads_work_is_not_undone():
    model = Model(ahead=collections.deque(), source=numbers())
    has_begun, may_fill = threading.Event(), threading.Event()

    def fill():
        has_begun.set()
        may_fill.wait()
        model.ahead.append(next(model.source))

    (thread := threading.Thread(target=fill)).start()
    has_begun.wait()
    with preserving([("", model)], may_repeat=False):
        may_fill.set()
        thread.join()
    assert (list(model.ahead), next(model.source)) == ([0], 1)


def test_an_array_too_large_to_copy_cannot_be_written_to(monkeypatch):
    monkeypatch.setattr(walk, "_MOST_ARRAY_BYTES", 8)
    model = Model(table=np.zeros(2))
    with pytest.raises(ValueError, match="read-only"), preserving([("", model)], may_repeat=False):
        bump_item(model.table)
    assert bump_item(model.table) == 1


def test_the_walk_is_bounded_but_misses_no_module(monkeypatch):
    monkeypatch.setattr(walk, "_MOST_OBJECTS", 50)
    chain = [Record()]
    for _ in range(2000):
        chain.append(Record(chain[-1]))
    model = nn.Sequential(Model(chain=chain[-1]), *(Model(record=Record()) for _ in range(1100)))
    with preserving([("", model)], may_repeat=False):
        bump(model[-1].record)
        bump(chain[0])
    assert (model[-1].record.count, chain[0].count) == (0, 1)
