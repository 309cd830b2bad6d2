"""A link feeds the engine with one program's messages, and carries its orders back."""
