"""Annotating a `tf.function` as it is traced, and building and running variants of its graph."""
