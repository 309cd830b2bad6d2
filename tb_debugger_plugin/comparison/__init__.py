"""The comparison of two run recordings. It needs no framework, and serves both `diff` and the tab."""
