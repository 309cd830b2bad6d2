"""The functions that a training program calls."""

import itertools
import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

from .adapters.registry import is_being_compiled, value_of
from .agent.containers import MOST_PARTS
from .agent.faults.options import OnFault, options_from
from .agent.uplink.connection import Target
from .agent.watch_names import watched_parts
from .launch.attachment import Attachment
from .launch.check_block import CheckedBlock
from .launch.ending import goodbye_after
from .launch.loaded_stop import SavedStop
from .protocol.tokens import read_token
from .saved.reading import open_stop
from .tensors import summary

DEFAULT_ADDRESS = "localhost:6064"

_Tensor = TypeVar("_Tensor")


class _Debugger:
    """What `attach` returns. As a context manager, it detaches at the end of the block."""

    def __init__(self, attachment: Attachment | None) -> None:
        self._attachment = attachment

    def detach(self) -> None:
        """Remove every hook and close the connection."""
        if self._attachment:
            self._attachment.detach()

    def __enter__(self) -> "_Debugger":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._attachment and isinstance(error, Exception | SystemExit):
            self._attachment.program_ended(error)
            self._attachment.finish(goodbye_after(error))
        self.detach()


def attach(
    address: str = DEFAULT_ADDRESS,
    wait: bool = True,
    break_on: str | Iterable[str] | None = None,
    on_fault: OnFault | None = None,
    save: str | os.PathLike[str] | None = None,
    trace_ops: bool = False,
    spike_sensitivity: float = 1.0,
) -> _Debugger:
    """Attach this process to the TensorBoard whose `--debugger_port` is at `address`.

    With `wait`, the program pauses at the start of its first step, and ConnectionError is raised if
    TensorBoard is not there. Without, it runs on and connects whenever TensorBoard is up.

    `break_on` says what is a fault from the start: "nonfinite", "spike", "exception", or several. `on_fault` says what
    follows: "pause", "skip", "exit" or "pdb". Each fault's stop is saved in the folder `save`. With `trace_ops`, every
    PyTorch op is watched as it runs, in place of replaying the bad step. A `spike_sensitivity` above 1 counts smaller
    jumps as spikes.

    A second call replaces the first. Under `tb-debugger`, and in a data loader's worker, it does nothing.
    """
    options = options_from(break_on, on_fault, save, trace_ops, spike_sensitivity=spike_sensitivity)
    if not isinstance(address, str):
        raise TypeError(f"address must be a string such as {DEFAULT_ADDRESS!r}, not {address!r}")
    target = Target(address.removeprefix("grpc://"), read_token())
    if Attachment.is_launched or _is_being_spawned():
        return _Debugger(None)
    if Attachment.current:
        Attachment.current.detach()
    attachment = Attachment(options)
    attachment.connect(target, wait)
    attachment.start()
    return _Debugger(attachment)


def check(
    break_on: str | Iterable[str] = "nonfinite",
    *,
    save: str | os.PathLike[str] | None = None,
    trace_ops: bool = False,
    spike_sensitivity: float = 1.0,
) -> AbstractContextManager[None]:
    """Check a `with` block, with no server. The first fault ends the block ahead of the bad update, with `Fault`."""
    return CheckedBlock(options_from(break_on, "exit", save, trace_ops, spike_sensitivity=spike_sensitivity))


def load(path: str | os.PathLike[str]) -> SavedStop:
    """Open a saved stop, or the newest in a folder of them. Raises ValueError if it is cut, damaged or too new."""
    return SavedStop(open_stop(path))


def _is_being_spawned() -> bool:
    """Return whether a spawned worker is running the main script's top level again, with any `attach` in it."""
    processes = sys.modules.get("multiprocessing")
    return bool(processes and getattr(processes.current_process(), "_inheriting", False))


def _attachment() -> Attachment | None:
    return None if is_being_compiled() else Attachment.current


def watch(name: str, tensor: _Tensor) -> _Tensor:
    """List a tensor or array in the tab under `name`, and return it unchanged.

    The tensors in a list, a tuple or a dict are listed one by one, as `name.0` or `name.key`.
    """
    if attachment := _attachment():
        with attachment.session.error_boundary:
            parts = watched_parts(str(name), tensor)
            for part in itertools.islice(parts, MOST_PARTS):
                attachment.watch(*part)
            if next(parts, None):
                text = f"tbdbg.watch({name!r}) was given more than {MOST_PARTS} tensors, and lists only the first."
                attachment.session.listing.notice(f"watch {name}", text)
    return tensor


def breakpoint() -> None:
    """Pause here."""
    if attachment := _attachment():
        with attachment.session.error_boundary:
            attachment.request("breakpoint")


def step() -> None:
    """End a step. Once it has been called, nothing else does."""
    if attachment := _attachment():
        with attachment.session.error_boundary:
            attachment.request("step")


def describe(tensor: object) -> str:
    """Return one line: dtype, shape, range, mean, standard deviation, and the counts of NaN and Inf."""
    value = value_of(tensor)
    return summary.describe(value.dtype, value.shape, value.summary())


# TensorFlow's AutoGraph leaves a function with this attribute as it is.
for _function in (watch, breakpoint, step, describe):
    vars(_function)["autograph_info__"] = None
