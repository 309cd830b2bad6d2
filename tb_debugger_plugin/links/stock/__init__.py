"""This link speaks the protocol of TensorFlow's stock debugger client."""
