"""PyTorch: modules, gradients, optimizers, and op-by-op tracing of non-finite values."""
