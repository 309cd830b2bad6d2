"""The adapter for PyTorch.

**Hooks** (`hooks/`) are set on PyTorch's classes, never on the user's objects, so models still pickle and copy. They
report model calls, backward passes and updates to the agent, and hand it the tensors that it wants (`taps.py`).
`mode.py` owns what the adapter is doing, and `switches.py` sets the recorder and the tracer to match.

**A healthy step** is recorded at its top level only (`recording/`). A module's call is one recorded call, with its
arguments and the random generators' state, and nothing watches inside it, so compiled code runs untouched. Between
modules a function mode records the few ops that lead to the loss. Ahead of the update, one read from the device tells
whether the losses and gradients are finite (`checks/`), and the recording is dropped.

**After a NaN** the recorded calls run again, eagerly (`replay/`), while a guard keeps them from changing the program.
The tracer, a dispatch mode, looks at the output of every op, and so finds the origin (`origins/`). Further replays on
other rows find the guilty examples (`examples/`).

**Where a replay would not do**, the tracer watches ops as they run: those that prepare data or write to weights, a
risky update, the rest of a step that was recorded only in part, and every op once replays have been given up.

`adapter.py` builds the parts and gives each what it needs. No part writes another's fields. Parts share only plain
records, such as a recorded call.
"""

import sys
from typing import Any

from ...agent.contract import Adapter, Agent
from ...agent.values import Value
from ...saved.reading import StoredStop
from ..common.patches import Patches


def load(agent: Agent, patches: Patches, loaded: dict[str, Adapter]) -> Adapter:
    from .adapter import TorchAdapter

    return TorchAdapter(agent, patches)


def value_of(tensor: object) -> Value | None:
    if not isinstance(tensor, sys.modules["torch"].Tensor):
        return None
    from .values import TorchValue

    return TorchValue(tensor)


def restore(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
    if not isinstance(model, sys.modules["torch"].nn.Module):
        return None
    from .restoring.restore import restore

    return restore(stop, model, optimizer, prefix)
