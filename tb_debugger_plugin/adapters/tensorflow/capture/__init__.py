"""This package names TensorFlow's tensors, gradients and variables, eager or traced, and reports them."""
