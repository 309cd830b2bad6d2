"""What travels over gRPC, and its conversion to and from bytes."""
