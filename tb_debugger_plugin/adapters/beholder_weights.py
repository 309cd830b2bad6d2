"""The trainable weights of what is handed to Beholder as its `session`."""

import sys
from typing import Any

from ..tensors.pictures import Layout


def trainable(holder: Any) -> list[tuple[str, Layout, Any]]:
    if hasattr(holder, "trainable_weights"):
        return [(weight.path, "kernel_out_last", weight) for weight in holder.trainable_weights]
    if hasattr(holder, "named_parameters"):
        return [(name, "kernel_out_first", each) for name, each in holder.named_parameters() if each.requires_grad]
    if hasattr(holder, "graph"):
        variables = holder.graph.get_collection("trainable_variables")
        return [(variable.name.removesuffix(":0"), "kernel_out_last", variable) for variable in variables]
    return []


def fetched(session: Any, tensor: Any) -> Any:
    """Return the tensor, or its value if it is one of TensorFlow 1, which has that only in its session."""
    tf = sys.modules.get("tensorflow")
    if not (tf and hasattr(session, "run") and (tf.is_symbolic_tensor(tensor) or isinstance(tensor, tf.Variable))):
        return tensor
    # A run of a monitored session would call its hooks, which count it as a step.
    if hasattr(session, "run_step_fn"):
        return session.run_step_fn(lambda context: context.session.run(tensor))
    return session.run(tensor)
