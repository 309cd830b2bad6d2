"""The gRPC doors into the engine: TensorFlow's stock client and our own."""
