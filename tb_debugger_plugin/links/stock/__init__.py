"""The link to TensorFlow's stock debugger client."""
