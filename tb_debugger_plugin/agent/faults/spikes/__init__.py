"""Spikes of the loss or of the gradient norm: detecting one, and explaining it."""
