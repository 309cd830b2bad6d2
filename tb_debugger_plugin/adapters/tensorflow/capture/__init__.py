"""Naming TensorFlow's tensors, gradients and variables, eager or traced, and reporting them."""
