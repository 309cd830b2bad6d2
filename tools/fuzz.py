"""Fuzz one of the parsers with atheris, which is not among the development requirements.

Usage: fuzz.py (slices | expressions | chunks | codec | messages) [-max_total_time=60]
"""

import sys
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["tb_debugger_plugin"]):
    from tb_debugger_plugin.protocol import native, stock_events
    from tb_debugger_plugin.tensors import evaluation, expressions, packing, slicing, summary
    from tb_debugger_plugin.tensors.libraries import OperandInfo

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import stock_wire

CUBE = np.arange(24.0).reshape(2, 3, 4)
TENSORS = {
    "a": CUBE,
    "b.c": CUBE > 3,
    "d/e": np.array([b"x"], object),
    "0": np.empty((0, 2)),
    "i": CUBE.astype("uint8"),
}
WORDS = [
    *TENSORS,
    *"()[],:.`-+*/%~<&|12 ",
    "...",
    "None",
    "**",
    "==",
    " and ",
    "not ",
    "prev(",
    "axis=",
    ".T",
    "1e999",
    "2j",
]
WORDS += [f".{name}(" for name in sorted(expressions.FUNCTIONS)]
EVENTS = [stock_wire.run_start(), *stock_wire.value_chunks("a", CUBE, 2), *stock_wire.value_chunks("b", CUBE)]
EVENTS.append(b"\x22\x0c1,d,2|0|1|\x0a\x00")  # A graph of one node.


def text_of(data: bytes) -> str:
    return "".join(WORDS[byte % len(WORDS)] if byte >= 128 else chr(byte) for byte in data)


def slices(data: bytes) -> None:
    with suppress(ValueError, IndexError):
        slicing.assigned(CUBE, text_of(data), np.array(1))


def expression(data: bytes) -> None:
    with suppress(ValueError):
        parsed = expressions.parse(text_of(data), lambda name: name if name in TENSORS else None)
        evaluation.show(evaluation.evaluate(parsed, lambda name, _: TENSORS[name], lambda _: OperandInfo("torch"), 1))


def chunks(data: bytes) -> None:
    reassembler = stock_events.Reassembler()
    with suppress(ValueError):
        for edits in filter(None, data.split(b"\xff")):
            event = bytearray(EVENTS[edits[0] % len(EVENTS)])
            for place, byte in zip(edits[1::2], edits[2::2], strict=False):
                event[place % len(event)] = byte
            reassembler.add(bytes(event))


def codec(data: bytes) -> None:
    given = atheris.FuzzedDataProvider(data)
    dtype = given.PickValueInList(["bool", "float64", "bfloat16", "int4", "complex64", "float8_e4m3fn", "int64"])
    shape = tuple(given.ConsumeIntInRange(-1, 3) for _ in range(given.ConsumeIntInRange(0, 3)))
    try:
        array = packing.unpack(packed := packing.Packed(dtype, shape, given.ConsumeBytes(256)))
    except ValueError:
        return
    assert packing.pack(array) == packed and summary.summarize(array).size == array.size


def messages(data: bytes) -> None:
    with suppress(ValueError):
        list(native.messages(data.split(b"\xff"), native.TO_SERVER))


if __name__ == "__main__":
    targets = {"slices": slices, "expressions": expression, "chunks": chunks, "codec": codec, "messages": messages}
    atheris.Setup([sys.argv[0], *sys.argv[2:]], targets[sys.argv[1]])
    atheris.Fuzz()
