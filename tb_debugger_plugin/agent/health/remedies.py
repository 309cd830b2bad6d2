"""What to do about a finding whose rule knows nothing more particular."""

from ...schema.health import Rule

REMEDIES: dict[Rule, str] = {
    "dead_relu": "Lower the learning rate, normalise this layer's input, or use a leaky ReLU or a GELU.",
    "saturated": "Normalise this layer's input, or initialise its weights smaller.",
    "vanishing_gradient": "Add residual connections or normalisation, or put ReLUs in the place of sigmoids and tanhs.",
    "exploding_gradient": "Scale the inputs and the targets, lower the learning rate, or clip the gradients.",
    "broadcast_loss": "Give the prediction and the target the same shape, such as by squeezing the last axis.",
    "growing_graph": "Keep only numbers from one step to the next, such as loss.item(), and build no ops in the loop.",
    "retracing": "Pass tensors in the place of Python numbers, and pad the batches to a few fixed shapes.",
    "unused_nonfinite": "Guard this op's input, or leave out the examples that it cannot take.",
    "stale_gradients": "Call zero_grad() between updates.",
    "double_softmax": "Give the loss the logits: remove the model's last activation.",
    "eval_mode": "Go back to training mode after each evaluation: model.train(), or training=True in Keras.",
    "ranks_differ": "Begin every rank from the same weights, and call the model only through its DDP wrapper.",
    "spike": "Run with --break-on spike, which stops there and tells a bad batch from a bad update.",
    "nonfinite_state": "Keep the NaN or Inf out of what is written there, and go back to an earlier checkpoint.",
}
