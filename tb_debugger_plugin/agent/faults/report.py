"""This writes a fault's report, as text for people and JSON for scripts. docs/origins.md gives the format."""

import json
import linecache
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from ...schema.origin import ChainOp
from ...tensors.dtypes import Array, computable, is_text
from .diagnosis import Fault

FORMAT = 1
_CHAIN_SHOWN = 12


def as_text(fault: Fault, step: int) -> str:
    origin, first = fault.origin, fault.origin.chain[0]
    rank = "" if origin.rank is None else f" on rank {origin.rank}"
    lines = [f"{origin.headline} ({first.phase}) at step {step}{rank}"]
    if first.file and first.line:
        lines += [
            f'  File "{first.file}", line {first.line}',
            f"    {linecache.getline(first.file, first.line).strip()}",
        ]
    lines += [f"  {origin.cause}", ""]
    operands = [*origin.inputs, *filter(None, [origin.output])]
    for operand in operands:
        at = f"; first bad at {list(operand.first_bad)}" if operand.first_bad and operand is origin.output else ""
        lines.append(f"  {operand.name.removeprefix('origin.')}: {operand.description}{at}")
    chain = list(map(_link, origin.chain))
    if len(chain) > _CHAIN_SHOWN:
        chain[_CHAIN_SHOWN - 3 : -3] = [f"({len(chain) - _CHAIN_SHOWN} more)"]
    lines += ["", f"  From there to {origin.reached}:", *(f"    {link}" for link in chain), ""]
    lines.append("  The weights are already changed." if origin.weights_changed else "  The weights are not updated.")
    return "\n".join([*lines, *([f"  {origin.caveat}"] if origin.caveat else [])])


def _link(op: ChainOp) -> str:
    return f"{op.op} ({op.phase})" + (f"  {os.path.basename(op.file)}:{op.line}" if op.file else "")


def write(fault: Fault, step: int, path: Path) -> list[str]:
    """Returns a line for each file, written or not. The small one goes first, in case the disk is nearly full."""
    origin = fault.origin
    arrays_path = path.with_suffix(".npz") if path.suffix != ".npz" else path.with_suffix(".inputs.npz")
    arrays = {name.removeprefix("origin."): _storable(value.numpy()) for name, value in fault.values.items()}
    report = {
        "format": FORMAT,
        "step": step,
        "origin": msgspec.to_builtins(origin.chain[0]) | ({} if origin.rank is None else {"rank": origin.rank}),
        "chain": msgspec.to_builtins(origin.chain),
        "born": origin.born,
        "reached": origin.reached,
        "cause": origin.cause,
        "weights_changed": origin.weights_changed,
        "caveat": origin.caveat or None,
        "inputs": [
            {
                "name": each.name.removeprefix("origin."),
                "description": each.description,
                "overwritten": each.overwritten,
            }
            for each in origin.inputs
        ],
        "arrays": arrays_path.name,
    }
    return [
        _write_whole(path, lambda file: file.write(json.dumps(report, indent=2).encode() + b"\n")),
        _write_whole(arrays_path, lambda file: np.savez(file, **arrays)),  # type: ignore[arg-type]
    ]


def _storable(array: Array) -> Array:
    """In a dtype that loads without pickle and without ml_dtypes."""
    return array.astype(bytes) if is_text(array) else array if array.dtype.isbuiltin == 1 else computable(array)


def _write_whole(path: Path, fill: Callable[[BinaryIO], object]) -> str:
    """A reader never finds half a file, and a failure leaves an earlier report as it was."""
    direct = path.exists() and not path.is_file()  # Such as /dev/stdout.
    draft = path if direct else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            fill(file)
        if not direct:
            draft.replace(path)
    except OSError as error:
        if not direct:
            draft.unlink(missing_ok=True)
        return f"cannot write {path}: {error.strerror or error}"
    return f"wrote {path}"
