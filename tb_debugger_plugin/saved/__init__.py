"""The readers and writers of saved stops and run recordings. They need no framework, and both sides use them."""
