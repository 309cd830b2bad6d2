"""TensorFlow 2: eager code, and `tf.function` graphs."""
