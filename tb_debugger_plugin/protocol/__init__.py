"""The messages that travel over gRPC, as bytes, and the checks of who may send them."""
