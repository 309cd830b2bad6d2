"""This package turns what travels over gRPC into bytes, and back."""
