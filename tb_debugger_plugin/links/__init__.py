"""The links, each of which feeds the engine with one program's messages, and carries its orders back."""
