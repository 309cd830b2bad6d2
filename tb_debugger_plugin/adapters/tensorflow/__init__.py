"""The adapter for TensorFlow 2, both eager and in a `tf.function`.

**Eager code** is tapped as it runs. Keras's layers and `tbdbg.watch` name tensors, and hooks on the gradient tape and
the optimizer report losses, gradients and updates (`capture/`). An update is checked before it is applied, once
for all of a strategy's replicas.

**A `tf.function`** is only observed while it is traced: the same hooks leave annotations on its graph, which say where
each named tensor is. When it is called and something is asked for, a *variant* runs in its place (`graphs/`). That is
a copy of the finished graph, which returns more tensors or calls back at tap points. A checked variant also returns
what its variables held before, and one sum that says whether all is finite. So its update is checked after it is
applied, and a bad one is taken back (`rollback.py`). If a variant itself fails, the function finishes the call.

**The journal** (`recording/`) has a record of each eager op and each call of the current step, while a fault may
follow. It owns the adapter's mode. A healthy step only appends to it, and drops it when the next step begins.

**After a fault** (`replay/`), the records are gone through in order. An eager op still has its tensors. A call is
*replayed*: interpreted op by op, on copies of its variables, and with the real call's batch and random draws. Each
non-finite tensor is linked to its op, and the chain leads back to the origin. To find the guilty examples, or to
explain a spike, the records of one pass are *rerun* on a changed batch.

`adapter.py` joins the parts. The debugger's own ops run under `private.unobserved`, where no hook sees them.
"""

import sys
from typing import Any

from ...agent.contract import Adapter, Agent
from ...agent.values import Value
from ...saved.reading import StoredStop
from ..common.patches import Patches


def load(agent: Agent, patches: Patches, loaded: dict[str, Adapter]) -> Adapter:
    from .adapter import TensorFlowAdapter
    from .private import check_names

    check_names()
    return TensorFlowAdapter(agent, patches)


def value_of(tensor: object) -> Value | None:
    tf = sys.modules["tensorflow"]
    if not (tf.is_tensor(tensor) or isinstance(tensor, tf.IndexedSlices)):
        return None
    from .values import value_of_tensor

    return value_of_tensor(tensor)


def restore(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any] | None:
    if not isinstance(model, sys.modules["tensorflow"].Module):
        return None
    from .restoring import restore_module

    return restore_module(stop, model, optimizer, prefix)
