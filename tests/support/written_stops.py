"""Saved stops that are written without a program, so that a test decides every byte of them."""

import itertools
import time

import numpy as np

from tb_debugger_plugin.saved import writing
from tb_debugger_plugin.saved.format import FORMAT, Contents, Header
from tb_debugger_plugin.schema.catalog import Line, TensorInfo
from tb_debugger_plugin.schema.control import Stop
from tb_debugger_plugin.schema.messages import Launch
from tb_debugger_plugin.schema.moment import Moment
from tb_debugger_plugin.schema.origin import ChainOp, Example, Examples, Origin, RecentStep
from tb_debugger_plugin.tensors.dtypes import name_of

FILE = "/elsewhere/train.py"
SOURCE = ["import numpy", "y = x.log()  # origin"]
STEP = 7

_SECONDS = itertools.count(time.time() - 1000)


def write_stop(folder, tensors=None, rows=(), axis=0, text="NaN born in log", file=FILE, received=False, **header):
    """`rows` of the tensor `input` are guilty. Each stop is newer than the one before."""
    tensors = tensors or {"input": np.arange(6, dtype="float32").reshape(2, 3)}
    stack = (Line(file, 2, "<module>"),)
    guilty = tuple(Example(row, 100 + row) for row in rows)
    examples = Examples("It is in some examples.", guilty, 0, "input", axis, "labels") if rows else None
    chain = (ChainOp("log", "forward", file, 2),)
    origin = Origin("NaN", chain, "loss", "A negative number.", 1, 6, stack=stack, received=received, examples=examples)
    stop = Stop(0, "nonfinite", STEP, text, None, stack, origin)
    recent = tuple(RecentStep(step, 2 - step / 4, step * 1.5, 0.01) for step in range(4, STEP))
    header = {"command": ("python", "train.py", "--name", "a b"), "versions": {"torch": "9.1"}, **header}
    whole = Header(FORMAT, stop, Launch("train.py"), next(_SECONDS), recent=recent, **header)
    with writing.drafting(folder, whole) as draft:
        stored = [draft.add(name, Moment(STEP), value) for name, value in tensors.items()]
        catalog = [TensorInfo(name, "input", "input", name_of(each), each.shape) for name, each in tensors.items()]
        return draft.finish(Contents(catalog, stored, sources={FILE: SOURCE}))


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


def make_newer(stop):
    path = stop / "stop.json"
    path.write_text(path.read_text().replace(f'"format": {FORMAT}', f'"format": {FORMAT + 1}', 1))
