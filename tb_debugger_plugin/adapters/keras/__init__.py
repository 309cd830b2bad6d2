"""Keras 3: layers, weights and optimizers, over the adapter of its backend."""
