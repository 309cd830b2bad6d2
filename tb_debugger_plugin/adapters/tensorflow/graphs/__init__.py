"""This package annotates a `tf.function` as it is traced, and runs rewritten copies of it."""
